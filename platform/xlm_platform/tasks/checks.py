"""What would make a task's scores mislead: stray tags, labels that training lacks, and splits that overlap."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from xlm_models.config import Task
from xlm_platform.output.console import some_of
from xlm_platform.output.quoting import escaped, quoted
from xlm_platform.tasks.examples import Example, Split, labels_in
from xlm_platform.tasks.tags import entity_type, is_entity_tag, marks_entities

_MOST_SHARED = 0.5
_MOST_LONG_SHARED = 0.2
_SHORT_TEXT = 40  # Characters.


@dataclass
class Findings:
    notes: list[str] = field(default_factory=list)
    faults: list[str] = field(default_factory=list)  # The files cannot be read as the user meant them.
    objections: list[str] = field(default_factory=list)  # They are read, but the user has to decide before training.


def check_tags(counts: Counter[str], place_of: Callable[[str], str], findings: Findings) -> None:
    """Find a tag that is in no scheme among tags that mark entities. It would turn entity F1 into accuracy."""
    strays = [tag for tag in counts if not is_entity_tag(tag)]
    if strays and (marks_entities(counts) or all(map(str.isdigit, counts))):
        findings.faults.append(
            f"{place_of(strays[0])} has the tag {quoted(strays[0])}, which is neither O nor like B-PER. Mend it, or "
            f"rename it with task.rename_labels={{{escaped(strays[0])}: TAG}}. "
            "If the tags do not mark entities, set task.metric=accuracy."
        )


def check_unseen_labels(task: Task, trained: Counter[str], scored: Sequence[Split], findings: Findings) -> None:
    """Find the labels of dev and test that no training example has, and that the model will never give."""
    unseen = Counter[str]()
    languages: dict[str, None] = {}
    for split in scored:
        for code, examples in split.items():
            counts = {label: count for label, count in labels_in({code: examples}).items() if label not in trained}
            unseen.update(counts)
            if counts:
                languages[code] = None
    where = f"The dev or test examples in {some_of(list(languages), 5)}"
    if unseen and task.kind == "classification":
        findings.objections.append(
            f"{where} have the label {some_of(list(map(quoted, unseen)))}, and the training examples only "
            f"{escaped(some_of(list(trained)))}. To leave those {unseen.total():,} rows out, set {_dropping(unseen)}."
        )
    elif unseen and task.kind == "tagging":
        known_types = set(map(entity_type, trained))
        new_types = {type_ for tag in unseen if (type_ := entity_type(tag)) and type_ not in known_types}
        advice = f" To score without them, set {_dropping(sorted(new_types))}." if new_types else ""
        findings.notes.append(
            f"{where} have {unseen.total():,} words tagged {escaped(some_of(sorted(unseen)))}, which training lacks. "
            f"They count as misses.{advice}"
        )


def _dropping(labels: Sequence[str] | Counter[str]) -> str:
    return f"task.drop_labels=[{escaped(','.join(list(labels)[:20]))}]"


def shared_with(later: Split, earlier: Sequence[Split]) -> dict[str, int]:
    """Count, for each language that has any, the examples whose texts an earlier split has too."""
    wanted = _texts(later)
    found = {texts for split in earlier for examples in split.values() for texts, _ in examples if texts in wanted}
    counts = {code: sum(example.texts in found for example in examples) for code, examples in later.items()}
    return {code: count for code, count in counts.items() if count}


def without_texts_of(split: Split, later: Sequence[Split]) -> Split:
    """Leave out the examples whose texts a later split has too."""
    barred = set().union(*map(_texts, later))
    return {code: [example for example in examples if example.texts not in barred] for code, examples in split.items()}


def describe_overlap(counts: dict[str, int], split: Split, name: str, earlier: str) -> str:
    shares = [f"{count:,} of the {len(split[code]):,} {name} examples in {code}" for code, count in counts.items()]
    return f"{some_of(shares, 20)} are also in {earlier}"


def is_largely_shared(test: Split, earlier: Sequence[Split]) -> bool:
    """Tell whether some test set shares more than chance explains. Short texts do come up twice."""
    long_examples = {code: list(filter(_is_long, examples)) for code, examples in test.items()}
    for part, most_shared in [(test, _MOST_SHARED), (long_examples, _MOST_LONG_SHARED)]:
        for code, count in shared_with(part, earlier).items():
            if count > most_shared * len(test[code]):
                return True
    return False


def _is_long(example: Example) -> bool:
    return sum(map(len, example.texts)) > _SHORT_TEXT


def _texts(split: Split) -> set[tuple[str, ...]]:
    return {example.texts for examples in split.values() for example in examples}
