"""Formats the roles of a request for a log line, with none of the client's text."""

from typing import Any

from .apis import Dialect
from .body.values import is_non_empty
from .conversation.model import (
    ASSISTANT,
    EXEMPT,
    INSTRUCTION,
    RESULT,
    USER,
    Message,
)
from .request import ParsedRequest

_HEAD_LENGTH = 6
_TAIL_LENGTH = 10
_CODE_BY_KIND = {USER: "U", RESULT: "T", ASSISTANT: "A", EXEMPT: "x"}


def format_role_sequence(request: ParsedRequest) -> str:
    """Return one code for each item of `request`, such as `D D U U`.

    The codes are S system, D developer, x exempt, U user, T tool result, A assistant,
    C tool call, and R any other output of the model. The `system` or `instructions`
    field counts as an S.
    """
    dialect = request.dialect
    items = dialect.get_items(request.body) or []
    if items and type(items[0]) is list:
        return f"a batch of {len(items)}"
    codes = ["S"] if is_non_empty(dialect.get_system_prompt(request.body)) else []
    omitted = range(_HEAD_LENGTH, len(items) - _TAIL_LENGTH)
    if len(omitted) < 3:
        codes += _list_codes(dialect, items, range(len(items)))
    else:
        codes += _list_codes(dialect, items, range(omitted.start))
        codes.append(f"({len(omitted)} more)")
        codes += _list_codes(dialect, items, range(omitted.stop, len(items)))
    return " ".join(codes) or "nothing"


def _list_codes(dialect: Dialect, items: list[Any], indexes: range) -> list[str]:
    codes = []
    for index in indexes:
        part = dialect.parse_items(items, index, index + 1)[0]
        if part.kind is ASSISTANT and (part.calls or part.opaque_call_ids):
            codes.append("C")
        elif type(part) is not Message or part.kind is not INSTRUCTION:
            codes.append(_CODE_BY_KIND.get(part.kind, "R"))
        elif dialect.parse_instruction(part) is None:
            codes.append("x")
        else:
            codes.append("S" if part.role == "system" else "D")
    return codes
