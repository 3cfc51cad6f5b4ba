"""Write the docs' tables of settings from the fields: `python -m xlm_platform.settings.reference docs`."""

import re
import sys
from pathlib import Path

from pydantic.fields import FieldInfo

from xlm_platform.settings.base import BaseJob
from xlm_platform.settings.finetuning import FinetuneJob
from xlm_platform.settings.pretraining import BY_RECIPE, Job
from xlm_platform.settings.recipes import RECIPES
from xlm_platform.settings.roles import marks_of

_TABLE = re.compile(r"(<!-- settings: (\w+) -->\n).*?(<!-- end of settings -->)", re.DOTALL)


def with_current_tables(page: str) -> str:
    """Return a page of the docs with each table of settings written anew."""
    return _TABLE.sub(lambda found: found[1] + _table(found[2]) + found[3], page)


def _table(name: str) -> str:
    set_by_a_recipe = {key for recipe in RECIPES.values() for key in recipe.defaults} if name == "pretraining" else ()
    lines = ["| key | default | meaning |", "|---|---|---|"]
    for key, field in _fields_in(name).items():
        marks = marks_of(field)
        default = BY_RECIPE if key in set_by_a_recipe else _default(field)
        link = f" ([more]({marks.see}))" if marks.see else ""
        lines.append(f"| `{key}` | {default} | {field.description}{link} |")
    return "\n".join(lines) + "\n"


def _fields_in(table: str) -> dict[str, FieldInfo]:
    if table == "finetuning":
        return {key: field for key, field in FinetuneJob.settings().items() if key not in BaseJob.settings()}
    wants_search = table == "search"
    return {key: field for key, field in Job.settings().items() if key.startswith("search.") == wants_search}


def _default(field: FieldInfo) -> str:
    if words := marks_of(field).default_in_words:
        return words
    match field.default:
        case _ if field.is_required():
            return "required"
        case bool(value):
            return str(value).lower()
        case int(value):
            return f"{value:,}"
        case float(value):
            return f"{value:g}"
        case str(value):
            return f"`{value}`"
    return ""


if __name__ == "__main__":
    for path in Path(sys.argv[1]).glob("*.md"):
        path.write_text(with_current_tables(path.read_text(encoding="utf-8")), encoding="utf-8")
