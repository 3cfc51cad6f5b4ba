"""The job file's JSON Schema, with which an editor completes keys and marks mistakes."""

from typing import Any

from pydantic.json_schema import GenerateJsonSchema

from xlm_platform.settings.base import BaseJob, Files, WorkerRange


class _AsWritten(GenerateJsonSchema):
    """Adds the short forms that a job file may use to pydantic's schema."""

    def list_schema(self, schema: Any) -> dict[str, Any]:
        many = super().list_schema(schema)
        return {"anyOf": [many, many["items"]]} if many.get("items") else many

    def str_schema(self, schema: Any) -> dict[str, Any]:
        return super().str_schema(schema) | {"type": ["string", "number"]}

    def model_schema(self, schema: Any) -> dict[str, Any]:
        full = super().model_schema(schema)
        kind = schema["cls"]
        if issubclass(kind, Files):
            return full | {"type": ["object", "string"]}
        return full | {"type": ["object", "array"]} if kind is WorkerRange else full

    def field_title_should_be_set(self, schema: Any) -> bool:
        return False


def editor_schema(kind: type[BaseJob]) -> dict[str, Any]:
    return {"$schema": _AsWritten.schema_dialect} | kind.model_json_schema(schema_generator=_AsWritten)
