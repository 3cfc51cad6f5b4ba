"""What the sections of a job file are made of."""

import re
from typing import Annotated, Any

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Discriminator, Field, Tag

MAX_CODE_LENGTH = 100  # A metric's name holds up to two codes, and MLflow allows it 250 characters.
# Control characters, line breaks, the marks that reorder text, and what stands for bytes that are not UTF-8.
_NOT_IN_A_CODE = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


def valid_code(code: str) -> str:
    """Return a language code, or raise ValueError if it is unfit for a terminal or for the name of a metric."""
    if len(code) > MAX_CODE_LENGTH:
        raise ValueError(f"a language code has at most {MAX_CODE_LENGTH} characters, and this has {len(code):,}")
    if _NOT_IN_A_CODE.search(code):
        raise ValueError("a language code cannot hold control characters")
    return code


def _no_bool(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError("should be a number")
    return value


def listed(value: Any) -> Any:
    return value if value is None or isinstance(value, list | tuple) else [value]


Count = Annotated[int, BeforeValidator(_no_bool), Field(gt=0)]
Whole = Annotated[int, BeforeValidator(_no_bool), Field(ge=0)]
Number = Annotated[float, BeforeValidator(_no_bool), Field(ge=0)]
Positive = Annotated[Number, Field(gt=0)]
Fraction = Annotated[Number, Field(lt=1)]
Alpha = Annotated[Number, Field(le=1)]
Text = Annotated[str, Field(min_length=1)]
Rows = Annotated[Count, Field(le=1 << 17)]
MaskRate = Annotated[Fraction, Field(gt=0)]

# A number or a schedule. Telling them apart first gives one error, not one for each alternative.
KIND = Discriminator(lambda value: "[schedule]" if isinstance(value, dict) else "[number]")
NUMBER, SCHEDULE, NOT_EMPTY = Tag("[number]"), Tag("[schedule]"), Field(min_length=1)

Code = Annotated[Text, AfterValidator(valid_code)]
Codes = Annotated[Annotated[list[Code], NOT_EMPTY] | None, BeforeValidator(listed)]
Texts = Annotated[Annotated[list[Text], NOT_EMPTY] | None, BeforeValidator(listed)]


class Section(BaseModel):
    model_config = ConfigDict(
        extra="forbid", frozen=True, allow_inf_nan=False, coerce_numbers_to_str=True, serialize_by_alias=True
    )

    @classmethod
    def sections(cls) -> dict[str, type["Section"]]:
        kinds = {name: field.annotation for name, field in cls.model_fields.items()}
        return {name: kind for name, kind in kinds.items() if isinstance(kind, type) and issubclass(kind, Section)}

    @classmethod
    def written_keys(cls) -> list[str]:
        return [field.alias or name for name, field in cls.model_fields.items()]
