"""What the sections of a job file are made of."""

from typing import Annotated, Any

from pydantic import BaseModel, BeforeValidator, ConfigDict, Discriminator, Field, Tag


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

Codes = Annotated[Annotated[list[Text], Field(min_length=1)] | None, BeforeValidator(listed)]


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
