"""This module has the base class of every API model, and rules that hold both offline and in the API server."""

import json
from collections.abc import Callable
from dataclasses import dataclass
from typing import Annotated, Any, ClassVar, Self

from pydantic import AfterValidator, BaseModel, ConfigDict, Field, model_validator
from pydantic.alias_generators import to_camel

Json = dict[str, Any]

Label = Annotated[str, Field(pattern=r"^[A-Za-z0-9][A-Za-z0-9_.-]*$", max_length=40)]
ObjectName = Annotated[str, Field(pattern=r"^[a-z0-9]([a-z0-9.-]*[a-z0-9])?$", max_length=253)]
Line = Annotated[str, Field(min_length=1, max_length=2048)]
Url = Annotated[str, Field(pattern=r"^https?://[^/ ]", max_length=2048)]
Text = Annotated[str, Field(min_length=1, max_length=65536)]
PythonName = Annotated[str, Field(pattern=r"^[A-Za-z_][A-Za-z0-9_.]*[.:][A-Za-z_][A-Za-z0-9_]*$", max_length=253)]
VariableName = Annotated[str, Field(pattern=r"^[A-Za-z_][A-Za-z0-9_]*$", max_length=253)]
# A requirement cannot start with a hyphen, which pip would read as an option.
Requirement = Annotated[str, Field(pattern=r"^[A-Za-z0-9./~][^\n]*$", max_length=2048)]
Count = Annotated[int, Field(ge=1, le=2**31 - 1)]
Natural = Annotated[int, Field(ge=0, le=2**31 - 1)]
MAX_FREE_FORM_DEPTH = 32
MAX_FREE_FORM_KIB = 256


def _within_limits(value: Json) -> Json:
    """Checks a free-form field's depth and size. The API server cannot, since CEL does not see into such a field."""
    level: list[object] = [value]
    for _ in range(MAX_FREE_FORM_DEPTH):
        level = [
            item
            for parent in level
            if isinstance(parent, dict | list)
            for item in (parent.values() if isinstance(parent, dict) else parent)
        ]
    if any(isinstance(item, dict | list) for item in level):
        raise ValueError(f"it may be nested at most {MAX_FREE_FORM_DEPTH} deep")
    if len(json.dumps(value, default=str)) > MAX_FREE_FORM_KIB * 1024:
        raise ValueError(f"it may have at most {MAX_FREE_FORM_KIB} KiB, as JSON")
    return value


FreeForm = Annotated[Json, AfterValidator(_within_limits)]


@dataclass(frozen=True)
class Rule:
    """A Rule is one constraint, written in CEL for the API server and in Python for `rljob validate`."""

    message: str
    cel: str
    holds: Callable[[Any], object]
    cel_message: str | None = None
    explain: Callable[[Any], str] | None = None


def exactly_one(*names: str) -> Rule:
    fields = [to_camel(name) for name in names]
    return Rule(
        f"set exactly one of {', '.join(fields)}",
        " + ".join(f"(has(self.{field}) ? 1 : 0)" for field in fields) + " == 1",
        lambda self: sum(getattr(self, name) is not None for name in names) == 1,
    )


def _add_rules(schema: Json, model: type["Model"]) -> None:
    if model.rules:
        schema["x-kubernetes-validations"] = [
            {"rule": rule.cel, "message": rule.message}
            | ({"messageExpression": rule.cel_message} if rule.cel_message else {})
            for rule in model.rules
        ]


class Model(BaseModel):
    model_config = ConfigDict(
        alias_generator=to_camel,
        validate_by_name=True,
        extra="forbid",
        frozen=True,
        strict=True,
        allow_inf_nan=False,
        use_attribute_docstrings=True,
        json_schema_extra=_add_rules,
    )
    rules: ClassVar[tuple[Rule, ...]] = ()

    @model_validator(mode="after")
    def _follow_rules(self) -> Self:
        for rule in self.rules:
            if not rule.holds(self):
                raise ValueError(rule.explain(self) if rule.explain else rule.message)
        return self

    def to_json(self) -> Json:
        return self.model_dump(mode="json", by_alias=True, exclude_none=True)

    def replace(self, **changes: Any) -> Self:
        """Returns a copy of the object with the given fields changed. The copy is not validated again."""
        return self.model_copy(update=changes)


class Observation(Model):
    # Unknown fields are ignored, because a newer trainer or operator may have written them.
    model_config = ConfigDict(extra="ignore")


def map_texts(change: Callable[[str], str], value: Any) -> Any:
    """Applies `change` to a string, or to every string within nested lists and the values of nested objects."""
    if isinstance(value, dict):
        return {key: map_texts(change, item) for key, item in value.items()}
    if isinstance(value, list):
        return [map_texts(change, item) for item in value]
    return change(value) if isinstance(value, str) else value
