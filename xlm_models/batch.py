"""What the encoder reads, in NumPy arrays or in tensors. Shapes: B rows, L tokens a row, T target slots a row."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any, Generic, Literal, Self, TypeVar

IGNORED = -100

Objective = Literal["mlm", "clm", "tlm"]
OBJECTIVES: tuple[Objective, ...] = ("mlm", "clm", "tlm")

Array = TypeVar("Array")


@dataclass(frozen=True)
class Inputs(Generic[Array]):
    tokens: Array  # [B, L], as the model sees them
    positions: Array | None = None  # [B, T], the tokens whose states are wanted. None: all of them.
    real: Array | None = None  # [B, L], false on the padding at a row's end. None: there is none.
    languages: Array | None = None  # [B, L] or [B, 1], rows of the language embeddings
    places: Array | None = None  # [B, L], rows of the position embeddings. None: 0, 1, 2, …
    causal: bool = False

    def arrays(self) -> dict[str, Array]:
        return {name: value for name, value in vars(self).items() if hasattr(value, "shape")}

    def map(self, function: Callable[[Any], Any]) -> Any:
        return replace(self, **{name: function(array) for name, array in self.arrays().items()})

    def rows(self, which: Any) -> Self:
        return self.map(lambda array: array[which])

    def split(self, parts: int) -> Iterator[Self]:
        count = len(self.tokens)  # type: ignore[arg-type]
        return (self.rows(slice(part * count // parts, (part + 1) * count // parts)) for part in range(parts))


@dataclass(frozen=True, kw_only=True)
class Batch(Inputs[Array]):
    """Every row has the same number of target slots, so that shapes are static."""

    labels: Array  # [B, T], the truth at each position, or IGNORED in a spare slot
    objective: str = "mlm"
