"""Built-in text: Django's translation catalogues (BSD licence), read from the installed package."""

import importlib.util
from collections import defaultdict
from pathlib import Path

from xlm_models.errors import UserError
from xlm_platform.storage import Location

DEMO = "demo://"  # In a job, in the place of a path.


def write_demo_text(folder: Location) -> None:
    """As `<code>.txt`. A file that is there stays."""
    there = {file.base_name for file in folder.children()}
    for code, own in _django_messages().items():
        if f"{code}.txt" not in there:
            (folder / f"{code}.txt").write(("\n\n".join(own) + "\n").encode())


def _django_messages() -> dict[str, list[str]]:
    """Each language's documents: one message each, with a line for each of its plural forms."""
    django = importlib.util.find_spec("django")
    if not (django and django.origin and importlib.util.find_spec("polib")):
        raise UserError(
            "The demo reads its text from Django. Install the `demo` extra, or run: pip install django polib"
        )
    import polib

    documents: dict[str, dict[str, None]] = defaultdict(dict)
    for path in sorted(Path(django.origin).parent.glob("**/locale/*/LC_MESSAGES/*.po")):
        code = path.parents[1].name
        for entry in polib.pofile(str(path)):
            if code == "en":
                forms = [entry.msgid, entry.msgid_plural]
            else:
                forms = [entry.msgstr, *entry.msgstr_plural.values()] if entry.translated() else []
            if lines := dict.fromkeys(" ".join(form.split()) for form in forms if form.strip()):
                documents[code]["\n".join(lines)] = None
    return {code: list(own) for code, own in documents.items()}
