"""Turn the YAML of a job file or of an override into values, within the limits for a job."""

from typing import Any

from ruamel.yaml import YAML, YAMLError
from ruamel.yaml.composer import Composer
from ruamel.yaml.constructor import SafeConstructor

from xlm_models.errors import UserError
from xlm_platform.output.quoting import shown
from xlm_platform.settings.limits import MAX_JOB_BYTES, check_count, check_depth, check_expanded


class _DatesAreText(SafeConstructor):
    """Read a date as text, so that `name: 2027-01-02` is a name."""


_DatesAreText.add_constructor("tag:yaml.org,2002:timestamp", SafeConstructor.construct_yaml_str)


class _LimitedComposer(Composer):
    """Stop parsing at the limits, and apply them to aliases before anything is built from those."""

    where = ""
    _nodes = 0
    _open_nodes = 0

    def compose_document(self) -> Any:
        self.warn_double_anchors = False  # The warning would print the lines, passwords and all.
        root = super().compose_document()
        check_expanded(root, self.where)
        return root

    def compose_node(self, parent: Any, index: Any) -> Any:
        self._nodes += 1
        self._open_nodes += 1
        check_count(self._nodes, self.where)
        check_depth(self._open_nodes, self.where)
        node = super().compose_node(parent, index)
        self._open_nodes -= 1
        return node


def parse_yaml(text: str | bytes, where: str) -> Any:
    """Parse YAML 1.2, in which `no` is Norwegian and 1e-4 is a number. `where` names the text in messages."""
    if len(text) > MAX_JOB_BYTES:
        raise UserError(f"{where} is over {MAX_JOB_BYTES >> 20} MiB, the limit for a job file. Is it the right file?")
    yaml = YAML(typ="safe", pure=True)
    yaml.Constructor = _DatesAreText
    yaml.Composer = _LimitedComposer
    yaml.composer.where = where
    try:
        return yaml.load(text)
    except (YAMLError, ValueError, TypeError, LookupError) as error:  # The last three come from such as `!!int x`.
        mark = getattr(error, "problem_mark", None)
        place = f" at line {mark.line + 1}" if mark else ""
        problem = getattr(error, "problem", None) or str(error).partition("\n")[0]
        raise UserError(f"{where} is not valid YAML{place}: {shown(problem)}.") from None
