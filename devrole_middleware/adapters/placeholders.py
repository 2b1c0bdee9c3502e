"""Converts Python objects to JSON for the core and back, with placeholders.

Three kinds of value get a placeholder:

- A value that JSON cannot represent, such as an image. It comes back as itself.
- A long text that the core only moves or joins. It is then neither encoded nor
  decoded, which halves the time of a rewrite.
- A list of tools or tool calls, unless a repair may read it.

The result must equal that of the same request as bytes. So a string that the core
parses, hashes or edits keeps its value, and equal texts share one placeholder.
"""

import os
import re
from collections.abc import Mapping
from math import isfinite
from typing import Any

from msgspec import json

from ..core.content import BILLING_PREFIX
from ..policy import Policy

# Random, so that no text of a caller is taken for a placeholder.
_PLACEHOLDER_PREFIX = f"devrole{os.urandom(8).hex()}"
_PLACEHOLDER = re.compile(rf"{_PLACEHOLDER_PREFIX}\d+;")
_MIN_TEXT_LENGTH = 200
# Repairs remove these from the start of a text.
_REMOVABLE_PREFIXES = (BILLING_PREFIX.decode(), "\n\n")
_SCALAR_TYPES = (int, bool, type(None))

# A text is reached through these fields alone. Ids and `arguments` are not among them.
_CONTENT_FIELDS = frozenset({"content", "output", "system", "instructions"})
_TEXT_FIELDS = _CONTENT_FIELDS.union(
    ("text", "thinking", "reasoning", "reasoning_content", "encrypted_content"),
    ("image_url", "url", "source", "input_audio", "data", "file", "file_data"),
)
# Only repairs read inside these.
_TOOL_FIELDS = ("tools", "tool_calls")


class PlaceholderTable:
    """The placeholders of one request that is rewritten under `policy`."""

    def __init__(self, policy: Policy) -> None:
        self._values: dict[str, Any] = {}
        self._placeholders: dict[int | str, str] = {}
        self._first_text_by_length: dict[int, str] = {}
        self._escapes_tags = bool(
            {"orphan-results", "call-text-result"} & policy.repairs
        )
        has_repairs = policy.repairs or policy.alternate
        self._unread_fields = () if has_repairs else _TOOL_FIELDS

    def substitute_field(self, name: str, value: Any, *, may_hold_text: bool) -> Any:
        """Return a copy of the field `name`, with a `value` that JSON represents.

        Args:
            may_hold_text: `value` is a conversation or lies on a path to its texts.
        """
        if name in self._unread_fields and _is_encodable_list(value):
            return self._substitute_object(value)
        return self._substitute_value(value, may_hold_text)

    def restore_values(self, value: Any) -> Any:
        """Return a copy of the decoded JSON `value` with no placeholders."""
        if type(value) is str:
            if type(text := self._values.get(value)) is str:
                return text
            return _PLACEHOLDER.sub(self._get_text, value)
        if type(value) is list:
            return list(map(self.restore_values, value))
        if type(value) is not dict:
            return value
        if _PLACEHOLDER_PREFIX in value:
            return self._values[value[_PLACEHOLDER_PREFIX]]
        return {name: self.restore_values(each) for name, each in value.items()}

    def _substitute_value(self, value: Any, may_hold_text: bool) -> Any:
        if type(value) is dict:
            return self._substitute_mapping(value, may_hold_text)
        if isinstance(value, str):
            if may_hold_text and len(value) >= _MIN_TEXT_LENGTH:
                return self._substitute_text(value)
            return str.__str__(value)  # the value of an enum, not its name
        if type(value) in _SCALAR_TYPES or (type(value) is float and isfinite(value)):
            return value
        if isinstance(value, list) or _is_tuple_of_mappings(value):
            return [self._substitute_value(each, may_hold_text) for each in value]
        if isinstance(value, Mapping):
            return self._substitute_mapping(value, False)
        return self._substitute_object(value)

    def _substitute_mapping(
        self, fields: Mapping[Any, Any], may_hold_text: bool
    ) -> Any:
        new_fields = {**fields}
        for name, value in fields.items():
            if type(name) is not str:
                return self._substitute_object(fields)
            if type(value) is str:
                if (
                    len(value) >= _MIN_TEXT_LENGTH
                    and may_hold_text
                    and name in _TEXT_FIELDS
                ):
                    new_fields[name] = self._substitute_text(value)
            elif value is not None:
                # An object as content may be serialized into a string.
                is_text_field = name in _TEXT_FIELDS and not (
                    type(value) is dict and name in _CONTENT_FIELDS
                )
                new_fields[name] = self.substitute_field(
                    name, value, may_hold_text=may_hold_text and is_text_field
                )
        return new_fields

    def _substitute_text(self, text: str) -> str:
        if (
            text.startswith(_REMOVABLE_PREFIXES)
            or text.isspace()
            or (self._escapes_tags and _can_form_result_tag(text))
            or _has_lone_surrogate(text)
        ):
            return str.__str__(text)
        # Hashing reads the whole text, so the first text of a length is keyed by it.
        is_first = self._first_text_by_length.setdefault(len(text), text) == text
        key = len(text) if is_first else text
        if key not in self._placeholders:
            self._placeholders[key] = self._add_placeholder(text)
        return self._placeholders[key]

    def _substitute_object(self, value: object) -> dict[str, str]:
        # Not a string, to which the core could join a note.
        return {_PLACEHOLDER_PREFIX: self._add_placeholder(value)}

    def _add_placeholder(self, value: object) -> str:
        placeholder = f"{_PLACEHOLDER_PREFIX}{len(self._values)};"
        self._values[placeholder] = value
        return placeholder

    def _get_text(self, match: re.Match[str]) -> str:
        value = self._values[match[0]]
        if not isinstance(value, str):
            raise TypeError(
                "a repair must convert a tool result or its arguments to text, but "
                f"it contains a value of type {type(value).__name__}"
            )
        return value


def _is_encodable_list(value: object) -> bool:
    """Return whether `value` is a non-empty list with no lone surrogate in it."""
    if type(value) is not list or not value:
        return False
    try:
        json.encode(value)
    except TypeError, UnicodeEncodeError:
        return False
    return True


def _is_tuple_of_mappings(value: object) -> bool:
    return isinstance(value, tuple) and any(isinstance(each, Mapping) for each in value)


def _can_form_result_tag(text: str) -> bool:
    """Return whether `text` may form `</tool_result`, alone or joined to another."""
    return bool(
        re.search("(?i)tool_result|assistant_text", text)
    ) or text.rstrip().endswith(("<", "/"))


def _has_lone_surrogate(text: str) -> bool:
    if text.isascii():
        return False
    try:
        text.encode()
    except UnicodeEncodeError:
        return True
    return False
