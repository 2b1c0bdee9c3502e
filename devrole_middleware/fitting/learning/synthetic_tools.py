"""Copies the structure of a client's tool definitions, with none of their text."""

from collections.abc import Sequence
from copy import deepcopy
from itertools import islice
from typing import Any

from msgspec import json

from ...apis import Dialect, Json
from ...body.values import DECODE_ERRORS, Value, view_json
from ...policy import REJECTED_SCHEMA_FEATURES
from ...repairs import schemas
from ..tool_probes import EXTENDED_PATTERN, UNANCHORED_PATTERN

_MAX_TOOL_COUNT = 1000
_MAX_SUBSCHEMA_COUNT = 500  # of one tool
_TYPES = ("string", "number", "integer", "boolean", "object", "array", "null")
_STRUCTURAL_KEYWORDS = (*schemas.MAP_KEYWORDS, *schemas.CHILD_KEYWORDS)


def copy_suspect_tools(dialect: Dialect, tools: Sequence[Value]) -> list[Json]:
    """Return chat tools that have each feature of `tools` that a backend may reject.

    A tool that adds no such feature is omitted, to keep the prompt short.
    """
    copies: list[Json] = []
    remaining_features = set(REJECTED_SCHEMA_FEATURES)
    for tool in tools[:_MAX_TOOL_COUNT]:
        try:
            functions = dialect.list_functions(json.decode(view_json(tool)))
        except (*DECODE_ERRORS, TypeError):
            continue
        for function in functions[:_MAX_TOOL_COUNT]:
            copy = _copy_function(function, dialect.schema_field, len(copies))
            if copy and _needs_repair(copy, remaining_features):
                copies.append({"type": "function", "function": copy})
                remaining_features = {
                    feature
                    for feature in remaining_features
                    if not _needs_repair(copy, {feature})
                }
    return copies


def _needs_repair(function: Json, features: set[str]) -> bool:
    repaired_function = deepcopy(function)
    schemas.repair_function(repaired_function, "parameters", features)
    return repaired_function != function


def _copy_function(function: Json, schema_field: str, index: int) -> Json | None:
    """Copy the structure of `function`; None if it is too large to send many times."""
    root = function.get(schema_field)
    if sum(1 for _ in schemas.iterate_subschemas(root)) > _MAX_SUBSCHEMA_COUNT:
        return None
    copy: Json = {"name": f"tool{index}"}
    if "description" in function:
        copy["description"] = _replace_scalar(function["description"])
    if schema_field in function:
        copy["parameters"] = _SchemaCopier(root).copy_schema(root)
    return copy


def _replace_scalar(value: Any) -> Any:
    if value is None or isinstance(value, bool):
        return value
    return 1 if isinstance(value, int | float) else "a"


def _replace_count(keyword: str, count: Any) -> Any:
    if not isinstance(count, int | float) or isinstance(count, bool):
        return _replace_scalar(count)
    if count > schemas.MAX_INT32:
        return schemas.MAX_SAFE_INTEGER
    is_minimum = keyword.startswith("min")
    if count >= schemas.MIN_LARGE_COUNT:
        return schemas.MIN_LARGE_COUNT + 1 if is_minimum else 100_000
    return 1 if is_minimum else 9


def _replace_pattern(pattern: Any) -> Any:
    if not isinstance(pattern, str):
        return _replace_scalar(pattern)
    if schemas.has_extended_syntax(pattern):
        is_anchored = schemas.is_anchored(pattern)
        return EXTENDED_PATTERN if is_anchored else EXTENDED_PATTERN.strip("^$")
    return "^[a-z]+$" if schemas.is_anchored(pattern) else UNANCHORED_PATTERN


class _SchemaCopier:
    """Copies the known keywords of the schema `root`, with placeholders as values."""

    def __init__(self, root: Any) -> None:
        self._root = root
        self._new_names: dict[str, str] = {}

    def copy_schema(self, schema: Any) -> Any:
        if isinstance(schema, list):
            children = schema[:_MAX_SUBSCHEMA_COUNT]
            return [self.copy_schema(child) for child in children]
        if not isinstance(schema, dict):
            return _replace_scalar(schema)
        copy: Json = {}
        for keyword, value in schema.items():
            if keyword in schemas.MAP_KEYWORDS and isinstance(value, dict):
                copy[keyword] = {
                    self._replace_name(name): self.copy_schema(value[name])
                    for name in islice(value, _MAX_SUBSCHEMA_COUNT)
                }
            elif keyword in _STRUCTURAL_KEYWORDS:
                copy[keyword] = self.copy_schema(value)
            elif keyword in schemas.COUNT_KEYWORDS:
                copy[keyword] = _replace_count(keyword, value)
            elif keyword == "pattern":
                copy[keyword] = _replace_pattern(value)
            elif keyword == "$ref":
                copy[keyword] = self._replace_reference(value)
            elif keyword in ("type", "required", "enum", "const", "description"):
                copy[keyword] = self._replace_values(keyword, value)
        return copy

    def _replace_values(self, keyword: str, value: Any) -> Any:
        if isinstance(value, list):
            elements = [
                self._replace_values(keyword, element)
                for element in value[:_MAX_SUBSCHEMA_COUNT]
                if not isinstance(element, list)
            ]
            return list(dict.fromkeys(elements))
        if keyword == "type" and value is not None:
            return value if value in _TYPES else "string"
        if keyword == "required" and isinstance(value, str):
            return self._replace_name(value)
        return _replace_scalar(value)

    def _replace_name(self, name: str) -> str:
        """Return a placeholder, unless `name` may be a reference's keyword or index."""
        if name in _STRUCTURAL_KEYWORDS or (name.isdigit() and len(name) < 3):
            return name
        return self._new_names.setdefault(name, f"p{len(self._new_names)}")

    def _replace_reference(self, reference: Any) -> str:
        path = schemas.split_reference(self._root, reference)
        if path is None:  # never a URL, which a server might fetch
            return "#/$defs/missing"
        return "/".join(["#", *(self._replace_name(token) for token in path)])
