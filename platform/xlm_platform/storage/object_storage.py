"""Folders on object storage, which has only names with slashes in them.

pyarrow imitates folders with marker objects, and its ways need more than a user's credentials often allow: it looks at
the bucket itself, or at the folders above. The functions here need only the objects below the path that they are given.
"""

from pyarrow import fs

_PLACEHOLDER = ".folder"  # An empty object that stands for a folder with nothing in it.


def describe(filesystem: fs.FileSystem, path: str) -> fs.FileInfo:
    """Tell whether a path is a file, a folder or nothing."""
    try:
        return filesystem.get_file_info(path)
    except OSError:
        # Credentials for `team/*` cannot ask about an object named `team`, and can list what lies below it.
        if not isinstance(filesystem, fs.S3FileSystem) or not _listing(filesystem, path, recursive=False):
            raise
        return fs.FileInfo(path, fs.FileType.Directory)


def child_names(filesystem: fs.FileSystem, folder: str) -> set[str]:
    """Return the names of the files and folders that lie directly in a folder."""
    # On Google Cloud Storage, pyarrow lists a folder only if it has a marker. The files below it show the others.
    listed = _listing(filesystem, folder, recursive=filesystem.type_name == "gcs")
    names = {info.path.removeprefix(f"{folder}/").partition("/")[0] for info in listed}
    return names - {"", _PLACEHOLDER}


def make_folder(filesystem: fs.FileSystem, folder: str) -> None:
    """Make a folder exist before it has files."""
    placeholder = f"{folder}/{_PLACEHOLDER}"
    if filesystem.get_file_info(placeholder).type == fs.FileType.NotFound:
        filesystem.open_output_stream(placeholder).close()


def move_files(filesystem: fs.FileSystem, folder: str, target: str) -> None:
    """Move each file below a folder to the same place below `target`."""
    for info in _listing(filesystem, folder, recursive=True):
        if info.is_file:
            filesystem.move(info.path, target + info.path.removeprefix(folder))


def _listing(filesystem: fs.FileSystem, folder: str, recursive: bool) -> list[fs.FileInfo]:
    return filesystem.get_file_info(fs.FileSelector(folder, allow_not_found=True, recursive=recursive))
