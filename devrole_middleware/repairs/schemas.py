"""Repairs one function's definition, as decoded JSON. It knows only JSON Schema.

A schema is untrusted input. No reference is fetched or expanded, and each subschema is
visited a fixed number of times.
"""

import re
from collections.abc import Callable, Iterator, Set
from copy import deepcopy
from typing import Any
from urllib.parse import unquote

from ..body.values import format_json

type Schema = dict[str, Any]

SCHEMA_LABEL = "JSON Schema of parameters: "
CONSTRAINT_LABEL = "Must match: "
MIN_LARGE_COUNT = 2000  # llama.cpp's grammar allows fewer repetitions
MAX_INT32 = 2**31 - 1
MAX_SAFE_INTEGER = 2**53 - 1  # zod gives every integer this bound

COUNT_KEYWORDS = ("minLength", "maxLength", "minItems", "maxItems")
RANGE_KEYWORDS = ("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum")
DEFINITION_KEYWORDS = ("$defs", "definitions")
# The value of each of these maps names to schemas.
MAP_KEYWORDS = ("properties", "patternProperties", *DEFINITION_KEYWORDS)
_RARE_KEYWORDS = ("allOf", "prefixItems", "additionalProperties", "not", "if")
# The value of each of these is a schema, or a list of schemas.
CHILD_KEYWORDS = ("items", "anyOf", "oneOf", "then", "else", *_RARE_KEYWORDS)

_COMPOSITION_KEYWORDS = ("$ref", "anyOf", "oneOf", "allOf")
_NON_NULL_KEYWORDS = (
    *("type", "description", "required", "enum", "pattern", "format", "$ref"),
    *(*MAP_KEYWORDS, *CHILD_KEYWORDS, *COUNT_KEYWORDS, *RANGE_KEYWORDS),
)
# Gemma 4's first templates skip a parameter that has one of these names.
RESERVED_NAMES = ("type", "description", "properties", "required", "nullable")
_TYPE_BY_KEYWORD = {"enum": "string", "properties": "object", "items": "array"}
# A lookaround, a named group, a class such as \d, or a backreference.
_find_extended_syntax = re.compile(r"\(\?[^:]|\\[1-9bBdDkpPsSwW]").search


def repair_function(function: Schema, schema_field: str, features: Set[str]) -> None:
    """Edit `function` for a backend that does not support `features`.

    Args:
        schema_field: The field of `function` that holds the schema of its parameters.
    """
    if "invalid-keywords" in features and function.get("description", "") is None:
        function["description"] = ""
    if "missing-descriptions" in features and function.get("description") is None:
        function["description"] = ""
    if "missing-parameters" in features and not function.get(schema_field):
        function[schema_field] = {"type": "object"}
    root = function.get(schema_field)
    if not isinstance(root, dict):
        return

    edits = [edit for name, edit in _EDIT_BY_FEATURE.items() if name in features]
    for schema in iterate_subschemas(root):
        for edit in edits:
            edit(schema)
    if "missing-parameters" in features:
        root.setdefault("properties", {})
    if "unresolved-references" in features:
        _repair_references(root)
    if "missing-descriptions" in features:
        for schema in _get_properties(root).values():
            if isinstance(schema, dict):
                schema.setdefault("description", "")
    excerpt = _select_dropped_schemas(root, features)
    if excerpt:
        _extend_description(function, SCHEMA_LABEL + format_json(excerpt))


def iterate_subschemas(root: Any) -> Iterator[Schema]:
    """Yield each schema in `root` before its children, so that it may be edited."""
    stack = [root]
    while stack:
        schema = stack.pop()
        if isinstance(schema, list):
            stack += schema
        elif isinstance(schema, dict):
            yield schema
            for keyword, value in schema.items():
                if keyword in CHILD_KEYWORDS:
                    stack.append(value)
                elif keyword in MAP_KEYWORDS and isinstance(value, dict):
                    stack += value.values()


def split_reference(root: Schema, reference: Any) -> list[str] | None:
    """Return the path of the JSON pointer `reference`; None unless it is in `root`."""
    if not isinstance(reference, str) or not (reference + "/").startswith("#/"):
        return None
    path = [
        unquote(token).replace("~1", "/").replace("~0", "~")
        for token in reference.split("/")[1:]
    ]
    target: Any = root
    for token in path:
        try:
            target = target[int(token) if isinstance(target, list) else token]
        except LookupError, TypeError, ValueError:
            return None
    return path


def is_anchored(pattern: str) -> bool:
    return pattern.startswith("^") and pattern.endswith("$")


def has_extended_syntax(pattern: str) -> bool:
    return bool(_find_extended_syntax(pattern))


def _extend_description(owner: Schema, text: str) -> None:
    """Append `text` to the description of `owner`, unless it already ends with it."""
    description = owner.get("description")
    if description is None or description == "":
        owner["description"] = text
    elif isinstance(description, str) and not description.endswith(text):
        owner["description"] = f"{description} {text}"


def _get_properties(schema: Schema) -> Schema:
    properties = schema.get("properties")
    return properties if isinstance(properties, dict) else {}


# What a backend rejects


def _move_to_description(schema: Schema, keyword: str) -> None:
    constraint = {keyword: schema.pop(keyword)}
    _extend_description(schema, CONSTRAINT_LABEL + format_json(constraint))


def _remove_invalid_keywords(schema: Schema) -> None:
    for keyword in _NON_NULL_KEYWORDS:
        if keyword in schema and schema[keyword] is None:
            del schema[keyword]
    if schema.get("properties") == []:  # PHP and Lua write an empty object like this
        schema["properties"] = {}
    for name, child in _get_properties(schema).items():
        # Draft 3 marks a required property in the property's own schema.
        if isinstance(child, dict) and isinstance(child.get("required"), bool):
            is_required = child.pop("required")
            if is_required and isinstance(schema.get("required", []), list):
                schema.setdefault("required", []).append(name)
    names = schema.get("required")
    if isinstance(names, list) and all(isinstance(name, str) for name in names):
        schema["required"] = list(dict.fromkeys(names))


def _replace_boolean_schemas(schema: Schema) -> None:
    def replace_boolean(value: Any) -> Any:
        if not isinstance(value, bool):
            return value
        return {} if value else {"not": {}}

    for keyword, value in schema.items():
        if keyword in MAP_KEYWORDS and isinstance(value, dict):
            schema[keyword] = {name: replace_boolean(value[name]) for name in value}
        elif keyword in CHILD_KEYWORDS and isinstance(value, list):
            schema[keyword] = [replace_boolean(child) for child in value]
    if schema.get("items") is False and "prefixItems" in schema:
        # llama.cpp would read `items` and ignore `prefixItems`.
        if isinstance(schema["prefixItems"], list):
            del schema["items"]
            schema.setdefault("maxItems", len(schema["prefixItems"]))
    elif "items" in schema:
        schema["items"] = replace_boolean(schema["items"])


def _remove_null_from_enum(schema: Schema) -> None:
    """The type `string` already excludes null."""
    values = schema.get("enum")
    if schema.get("type") == "string" and isinstance(values, list):
        schema["enum"] = [value for value in values if value is not None] or values


def _move_unanchored_pattern(schema: Schema) -> None:
    """With `.*` around it, a grammar would run past the string's closing quote."""
    pattern = schema.get("pattern")
    if isinstance(pattern, str) and not is_anchored(pattern):
        _move_to_description(schema, "pattern")


def _move_extended_pattern(schema: Schema) -> None:
    pattern = schema.get("pattern")
    if isinstance(pattern, str) and has_extended_syntax(pattern):
        _move_to_description(schema, "pattern")


def _move_counts(schema: Schema, min_count: int) -> None:
    for keyword in COUNT_KEYWORDS:
        count = schema.get(keyword)
        if isinstance(count, int | float) and count >= min_count:
            _move_to_description(schema, keyword)


def _add_missing_items(schema: Schema) -> None:
    """A tuple takes draft 7's form: beside `items`, llama.cpp ignores `prefixItems`."""
    if schema.get("type") == "array" and "items" not in schema:
        schema["items"] = schema.pop("prefixItems", {})


_EDIT_BY_FEATURE: dict[str, Callable[[Schema], None]] = {
    "invalid-keywords": _remove_invalid_keywords,
    "boolean-schemas": _replace_boolean_schemas,
    "null-in-enum": _remove_null_from_enum,
    "unanchored-patterns": _move_unanchored_pattern,
    "extended-patterns": _move_extended_pattern,
    "overflowing-counts": lambda schema: _move_counts(schema, MAX_INT32 + 1),
    "large-counts": lambda schema: _move_counts(schema, MIN_LARGE_COUNT),
    "missing-items": _add_missing_items,
}


def _repair_references(root: Schema) -> None:
    """Point `#` to a copy of `root`, and move a reference that has no target."""
    recursive_schemas = []
    for schema in iterate_subschemas(root):
        if "$ref" in schema:
            path = split_reference(root, schema["$ref"])
            if path is None:
                _move_to_description(schema, "$ref")
            elif not path:
                recursive_schemas.append(schema)
    definitions = root.get("$defs", {})
    if not recursive_schemas or not isinstance(definitions, dict):
        return
    index = 0
    while f"Parameters{index}" in definitions:
        index += 1
    for schema in recursive_schemas:
        schema["$ref"] = f"#/$defs/Parameters{index}"
    omitted_keywords = ("$schema", "$id", *DEFINITION_KEYWORDS)
    copy = {name: root[name] for name in root if name not in omitted_keywords}
    root["$defs"] = definitions | {f"Parameters{index}": deepcopy(copy)}


# What a template drops


def _select_dropped_schemas(root: Schema, features: Set[str]) -> Schema:
    """Return the parts of `root` that use one of `features`, and what they refer to."""
    # An entry of a map is selected whole and once, which keeps the excerpt linear.
    selected_paths: set[tuple[str, ...]] = set()
    pending_schemas = []
    for name, schema in _get_properties(root).items():
        is_reserved = "reserved-names" in features and name in RESERVED_NAMES
        if is_reserved or not features.isdisjoint(_find_features(schema)):
            selected_paths.add(("properties", name))
            pending_schemas.append(schema)
    for keyword in _COMPOSITION_KEYWORDS:
        if keyword in root and "root-composition" in features:
            selected_paths.add((keyword,))
            pending_schemas.append({keyword: root[keyword]})

    while pending_schemas:
        for schema in iterate_subschemas(pending_schemas.pop()):
            path = split_reference(root, schema.get("$ref"))
            if not path:
                continue
            target = root[path[0]]
            is_entry = path[0] in MAP_KEYWORDS and isinstance(target, dict)
            entry_path = tuple(path[: 2 if is_entry else 1])
            if entry_path not in selected_paths:
                selected_paths.add(entry_path)
                pending_schemas.append(target[path[1]] if entry_path[1:] else target)

    excerpt = {}
    for keyword, value in root.items():
        if (keyword,) in selected_paths:
            excerpt[keyword] = value
        elif keyword in MAP_KEYWORDS and isinstance(value, dict):
            names = [name for name in value if (keyword, name) in selected_paths]
            if names:
                excerpt[keyword] = {name: value[name] for name in names}
    return excerpt


def _find_features(parameter: Any) -> Iterator[str]:
    """Yield the features in the schema of one `parameter` that a template may drop."""
    for schema in iterate_subschemas(parameter):
        for keyword in ("$ref", "anyOf", "oneOf", "const", "enum"):
            if keyword in schema:
                yield keyword
        for keyword, expected_type in _TYPE_BY_KEYWORD.items():
            if schema.get(keyword) and schema.get("type") != expected_type:
                yield "type-arrays"  # or no type: templates branch on it
        if _get_properties(schema):
            yield "nested-objects"
        items = schema.get("items")
        if items and not (isinstance(items, dict) and items.keys() <= {"type"}):
            yield "array-items"
        for keyword in (*_RARE_KEYWORDS, "patternProperties"):
            if schema.get(keyword) and not isinstance(schema[keyword], bool):
                yield "other-subschemas"
        for keyword in (*COUNT_KEYWORDS, *RANGE_KEYWORDS):
            bound = schema.get(keyword)
            if isinstance(bound, int | float) and abs(bound) < MAX_SAFE_INTEGER:
                yield "bounds"
