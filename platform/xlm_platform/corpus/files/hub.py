"""Data sets on the Hugging Face Hub, which huggingface_hub fetches into its own cache."""

import re

from xlm_models.errors import UserError
from xlm_platform.output.quoting import shown

HUB = "hf://"
_ADDRESS = re.compile(r"hf://datasets/(?P<repository>[^/@]+/[^/@]+)(@(?P<revision>[^/]+))?(/(?P<inside>.*))?")


def fetched(address: str) -> str:
    """Fetch the files that an address means, and return the same file, folder or glob as a local path."""
    from huggingface_hub import snapshot_download

    parts = _ADDRESS.fullmatch(address)
    if not parts:
        raise UserError(f"{shown(address)} should look like hf://datasets/OWNER/NAME[@REVISION][/FOLDER].")
    inside = (parts["inside"] or "").strip("/")
    pattern = inside.replace("**/", "*")  # In these patterns * also matches a slash.
    try:
        snapshot = snapshot_download(
            parts["repository"],
            repo_type="dataset",
            revision=parts["revision"],
            allow_patterns=[pattern, f"{pattern}/*"] if inside else None,
        )
    except (OSError, ValueError) as error:
        raise UserError(f"Cannot fetch {shown(address)}: {shown(str(error))}") from None
    return f"{snapshot}/{inside}".rstrip("/")
