"""The job files that `xlm init` writes."""

import json
from pathlib import Path

from xlm_models.errors import UserError
from xlm_platform.settings.finetuning import FinetuneJob
from xlm_platform.settings.json_schema import editor_schema
from xlm_platform.settings.load import kind_of

_PACKAGE = Path(__file__).parents[1]
TEMPLATES = _PACKAGE / "jobs" if (_PACKAGE / "jobs").is_dir() else _PACKAGE.parents[1] / "jobs"  # Wheel or checkout.


def write_template(template: str, target: Path) -> None:
    names = sorted(path.stem for path in TEMPLATES.glob("*.yaml"))
    if template not in names:
        raise UserError(f"There is no template {template!r}. Choose from: {', '.join(names)}.")
    if target.exists():
        raise UserError(f"{target} exists already. Move it, or name another file with --output.")
    kind = kind_of(source := TEMPLATES / f"{template}.yaml")
    schema = target.with_name(f".xlm-{'finetune' if kind is FinetuneJob else 'job'}.schema.json")
    target.write_bytes(f"# yaml-language-server: $schema=./{schema.name}\n".encode() + source.read_bytes())
    schema.write_text(json.dumps(editor_schema(kind), indent=1))
