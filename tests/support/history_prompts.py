"""Checks the prompts that real servers render for tool histories with defects."""

import os
import re
from collections import Counter

from .conversations import find_markers
from .histories import (
    HistoryGenerator,
    build_call,
    build_calls,
    build_message,
    build_result,
    convert_history,
)

# The number of random histories for each model and API.
HISTORY_COUNT = int(os.environ.get("HISTORIES", 6))

_LONG_ID = "call_Qx7Lm2Vb9Tn4Rk8Wz1Yc5Hd3"
_USER = build_message("user", "<U0>")
_NEXT_USER = build_message("user", "<U9>")
_CALL = build_calls("abcDEF001")
_RESULT = build_result("abcDEF001", "<T1a>")


def _build_blocks(*texts):
    return [{"type": "text", "text": text} for text in texts]


_NAMED_HISTORIES = {
    "long id": [_USER, build_calls(_LONG_ID), build_result(_LONG_ID, "<T1a>")],
    "repeated id": [
        _USER,
        *(build_calls("call_0"), build_result("call_0", "<T1a>")),
        *(build_calls("call_0"), build_result("call_0", "<T2a>")),
    ],
    "no result": [_USER, _CALL, _NEXT_USER],
    "null content": [_USER, _CALL | {"content": None}, _RESULT],
    "null answer": [_USER, build_message("assistant", None), _NEXT_USER],
    "null result": [_USER, _CALL, _RESULT | {"content": None}],
    "content lists": [
        build_message("user", _build_blocks("<U0a>", "<U0b>")),
        _CALL,
        _RESULT | {"content": _build_blocks("<T1a>", "<T1b>")},
        build_message("assistant", _build_blocks("<A2a>", "<A2b>")),
        _NEXT_USER,
    ],
    "truncated arguments": [
        _USER,
        build_calls(build_call("abcDEF001", '{"key": "<C1>')),
        _RESULT,
    ],
}


def find_history_errors(fetch_prompt, api, model="m", *, optional_codes="R"):
    """Return the error of each named or random history whose prompt is wrong.

    Args:
        optional_codes: The codes of the markers that the model's format may omit.
    """
    histories = dict(_NAMED_HISTORIES)
    for seed in range(HISTORY_COUNT):
        histories[f"seed {seed}"] = HistoryGenerator(seed).add_exchanges(3)
    errors = {}
    for number, (name, messages) in enumerate(histories.items()):
        request = convert_history(messages, api, merges_user_messages=number % 2)
        prompt = fetch_prompt(api, request | {"model": model})
        if not isinstance(prompt, str):
            errors[name] = f"HTTP {prompt.status_code}: {prompt.text[-300:]}"
        elif error := _find_prompt_error(messages, prompt, optional_codes):
            errors[name] = error
    return errors


def _find_prompt_error(messages, prompt, optional_codes):
    # Go's JSON encoder escapes angle brackets.
    prompt = re.sub(
        r"\\+u003([ce])", lambda match: chr(int(f"3{match[1]}", 16)), prompt
    )
    actual, expected = (
        [marker for marker in find_markers(value) if marker[0] not in optional_codes]
        for value in (prompt, messages)
    )
    if Counter(actual) != Counter(expected):
        return f"expected {expected}, but the prompt has {actual}"
    call_numbers = [int(marker[1:-1]) for marker in actual if marker[0] == "T"]
    if call_numbers != sorted(call_numbers):
        return f"the results are not in the order of their calls: {actual}"
    return ""
