"""The base of every typed shape, and the field types that several share."""

from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field
from pydantic.alias_generators import to_camel

from flashover_operator.api.names import Object

Name = Annotated[str, Field(pattern=r"^[a-z0-9]([-a-z0-9.]*[a-z0-9])?$", max_length=253)]
Size = Annotated[str, Field(pattern=r"^[0-9]{1,15}(\.[0-9]{1,3})?([KMGT]i|[kMGT])?$", max_length=24)]
Count = Annotated[int, Field(ge=1, le=2**31 - 1)]


class Model(BaseModel):
    model_config = ConfigDict(
        alias_generator=to_camel, populate_by_name=True, use_attribute_docstrings=True, protected_namespaces=()
    )

    def dump(self) -> Object:
        return self.model_dump(mode="json", by_alias=True, exclude_none=True)


def rules(*pairs: tuple[str, str]) -> ConfigDict:
    """CEL expressions that the API server checks, each with what it says when false."""
    checks: Any = [{"rule": rule, "message": message} for rule, message in pairs]
    return ConfigDict(json_schema_extra={"x-kubernetes-validations": checks})


class Toleration(Model):
    key: str | None = None
    operator: Literal["Equal", "Exists"] | None = None
    value: str | None = None
    effect: Literal["NoSchedule", "PreferNoSchedule", "NoExecute"] | None = None
    toleration_seconds: int | None = None
