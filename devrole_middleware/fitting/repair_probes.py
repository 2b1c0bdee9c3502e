"""The probes that show whether a backend needs each repair."""

from typing import Any

from msgspec import json

from ..apis import Json
from .probes import (
    ARGUMENT_VALUE,
    IMAGE_URL,
    TOOL_ARGUMENTS,
    TOOL_NAME,
    TOOLS,
    Probe,
    build_call_id,
    build_calls,
    build_marker,
    build_message,
    build_probe,
    build_probes,
    build_text_blocks,
)

_CHAT = ("chat",)
_CHAT_LIKE = ("chat", "ollama")
_FIRST_ID = build_call_id(1)
_SECOND_ID = build_call_id(2)
# Reasoning with no marker shows a rejection even where a template prints no reasoning.
_UNMARKED_REASONING = "Look it up."
_MARKED_REASONING = build_marker(1, "R")
_IMAGE = {"type": "image_url", "image_url": {"url": IMAGE_URL}}

_USER = build_message(0, "U")
_NEXT_USER = build_message(5, "U")
_CALL = build_calls(_FIRST_ID)
_RESULT = build_message(2, "T", tool_call_id=_FIRST_ID)
_SECOND_RESULT = build_message(3, "T", tool_call_id=_SECOND_ID)


def _build_tool_probe(*messages: Json, **options: Any) -> Probe:
    return Probe([_USER, *messages], TOOLS, **options)


def _build_id_probe(call_id: str) -> Probe:
    result = _RESULT | {"tool_call_id": call_id}
    return _build_tool_probe(build_calls(call_id), result, is_combinable=True)


def _build_repeated_id_probe(*tool_names: str, is_parallel: bool) -> Probe:
    """Call two tools with one id. Some templates then name one tool in both results."""

    def replace_name(value: Json, name: str) -> Json:
        return value | {"function": value["function"] | {"name": name}}

    def has_equal_name_counts(prompt: str) -> bool:
        return prompt.count(tool_names[0]) == prompt.count(tool_names[1])

    calls = [replace_name(_CALL["tool_calls"][0], name) for name in tool_names]
    first_call, second_call = (_CALL | {"tool_calls": [call]} for call in calls)
    messages = [first_call, _RESULT, second_call]
    if is_parallel:
        messages = [_CALL | {"tool_calls": calls}, _RESULT]
    return Probe(
        [_USER, *messages, _SECOND_RESULT | {"tool_call_id": _FIRST_ID}],
        [replace_name(TOOLS[0], name) for name in tool_names],
        verify_prompt=has_equal_name_counts,
        is_combinable=True,
    )


def _is_attributable(prompt: str) -> bool:
    """Return whether `prompt` has the call ids, or its results in the calls' order."""
    if _FIRST_ID in prompt and _SECOND_ID in prompt:
        return True
    return prompt.find(_RESULT["content"]) < prompt.find(_SECOND_RESULT["content"])


def _remove_field(message: Json, name: str) -> Json:
    return {key: value for key, value in message.items() if key != name}


def _build_answer_probe(*, apis: tuple[str, ...] = (), **fields: Any) -> Probe:
    """Build user, assistant, user. `fields` are the assistant's only fields."""
    return Probe([_USER, {"role": "assistant", **fields}, _NEXT_USER], apis=apis)


def _build_block_probes(*messages: Json, tools: list[Json]) -> tuple[Probe, ...]:
    """Build the probes for `messages` that have blocks.

    Ollama's own API always rejects blocks, so its probe is not combinable.
    """
    apis = ("chat", "responses", "messages")
    return (
        Probe([*messages], tools, apis, is_combinable=True),
        Probe([*messages], tools, ("ollama",)),
    )


def _build_reasoning_item_probe(**fields: Any) -> Probe:
    summary = [{"type": "summary_text", "text": _UNMARKED_REASONING}]
    item = {"type": "reasoning", "id": "rs_1", "summary": summary, **fields}
    messages = [_USER, item, build_message(2, "A"), _NEXT_USER]
    return Probe(messages, apis=("responses",))


_THINKING_BLOCK_PROBE = _build_answer_probe(
    content=[
        {"type": "thinking", "thinking": _UNMARKED_REASONING, "signature": ""},
        {"type": "text", "text": build_marker(1, "A")},
    ],
    apis=("chat", "messages", "ollama"),
)
_REASONING_CONTENT_PROBE = _build_answer_probe(
    content=build_marker(1, "A"), reasoning_content=_UNMARKED_REASONING, apis=_CHAT
)._replace(is_combinable=True)

# A backend needs a repair, or `alternate`, if it renders one of these only with it.
# Where two repairs fix a probe, the search selects the one that is listed first.
REPAIR_PROBES: dict[str, tuple[Probe, ...]] = {
    "legacy-calls": (
        _build_tool_probe(
            {
                "role": "assistant",
                "content": "",
                "function_call": _CALL["tool_calls"][0]["function"],
            },
            {"role": "function", "name": TOOL_NAME, "content": _RESULT["content"]},
            apis=_CHAT_LIKE,
        ),
        _build_tool_probe(
            _CALL
            | {
                "tool_calls": [
                    {
                        "id": _FIRST_ID,
                        "type": "custom",
                        "custom": {"name": TOOL_NAME, "input": ARGUMENT_VALUE},
                    }
                ]
            },
            _RESULT,
            apis=("chat", "responses"),
        ),
    ),
    "tool-arguments": tuple(
        _build_tool_probe(build_calls(_FIRST_ID, arguments=arguments), _RESULT)
        for arguments in (
            TOOL_ARGUMENTS[:-2],
            json.encode(TOOL_ARGUMENTS).decode(),
            f'["{ARGUMENT_VALUE}"]',
            "null",
        )
    ),
    "content-types": (
        _build_answer_probe(reasoning_content=_UNMARKED_REASONING, apis=_CHAT_LIKE),
        _build_answer_probe(
            content=build_marker(1, "A"),
            name=None,
            reasoning_content=None,
            tool_calls=[],
            apis=_CHAT_LIKE,
        ),
        _build_answer_probe(content=None),
        _build_tool_probe(_CALL, _RESULT | {"content": {"sky": _RESULT["content"]}}),
    ),
    "null-fields": (
        _build_tool_probe(
            _CALL | {"content": None}, _RESULT, apis=_CHAT_LIKE, is_combinable=True
        ),
        _build_answer_probe(
            content=build_marker(1, "A"), refusal=None, tool_calls=None, apis=_CHAT_LIKE
        )._replace(is_combinable=True),
    ),
    "unsupported-reasoning": (
        _THINKING_BLOCK_PROBE._replace(apis=("messages",)),
        _REASONING_CONTENT_PROBE,
        _build_reasoning_item_probe(),
    ),
    "encrypted-reasoning": (
        _build_reasoning_item_probe(encrypted_content="b3BhcXVl"),
        _build_answer_probe(
            content=[
                {"type": "redacted_thinking", "data": "b3BhcXVl"},
                {"type": "text", "text": build_marker(1, "A")},
            ],
            apis=("messages",),
        ),
    ),
    "unsupported-images": (
        Probe(
            [
                _USER | {"content": [*build_text_blocks(0, "U")[:1], _IMAGE]},
                build_message(1, "A"),
                _NEXT_USER,
            ]
        ),
    ),
    "reasoning-rename": (
        _REASONING_CONTENT_PROBE,
        _build_tool_probe(
            _CALL | {"reasoning_content": _MARKED_REASONING}, _RESULT, apis=_CHAT
        ),
    ),
    "reasoning-fields": (
        _THINKING_BLOCK_PROBE,
        _build_tool_probe(
            _CALL | {"reasoning": _MARKED_REASONING}, _RESULT, apis=_CHAT_LIKE
        ),
        _build_reasoning_item_probe(),
    ),
    "text-blocks": _build_block_probes(
        _USER | {"content": build_text_blocks(0, "U")},
        build_message(1, "A", content=build_text_blocks(1, "A")),
        _NEXT_USER,
        tools=[],
    ),
    "empty-turns": build_probes("UEU"),
    # vLLM shortens a long id for Mistral's models by itself, but not a short one.
    "short-call-ids": (
        _build_id_probe("call_0"),
        _build_id_probe("call_5fJq8Zk2Wm7Rb4Xc9Tn3Vd6H"),
    ),
    "tool-call-ids": (
        _build_repeated_id_probe("get_tides", "get_winds", is_parallel=True),
        _build_repeated_id_probe("get_roads", "get_trains", is_parallel=False),
        _build_tool_probe(
            _CALL | {"tool_calls": [_remove_field(_CALL["tool_calls"][0], "id")]},
            _remove_field(_RESULT, "tool_call_id"),
        ),
    ),
    "orphan-results": build_probes("UO", "UAOU"),
    "result-order": (
        _build_tool_probe(
            build_calls(_FIRST_ID, _SECOND_ID),
            _SECOND_RESULT,
            _RESULT,
            verify_prompt=_is_attributable,
        ),
    ),
    "misplaced-results": (
        *build_probes("UCUT"),
        _build_tool_probe(
            _CALL,
            _RESULT,
            _SECOND_RESULT | {"tool_call_id": _FIRST_ID},
            is_combinable=True,
        ),
    ),
    "missing-results": build_probes("UCU", "UPTUAU"),
    "call-text-reasoning": (
        _build_tool_probe(
            build_calls(
                _FIRST_ID,
                content=build_marker(1, "X"),
                reasoning_content=_MARKED_REASONING,
            ),
            _RESULT,
        ),
    ),
    "parallel-calls": build_probes("UPTT"),
    "mixed-results": (
        _build_tool_probe(
            _CALL,
            {
                "role": "user",
                "content": [
                    {
                        "type": "tool_result",
                        "tool_use_id": _FIRST_ID,
                        "content": _RESULT["content"],
                    },
                    {"type": "text", "text": _NEXT_USER["content"]},
                ],
            },
            apis=("messages",),
        ),
    ),
    "result-images": (
        _build_tool_probe(
            _CALL, _RESULT | {"content": [*build_text_blocks(2, "T")[:1], _IMAGE]}
        ),
    ),
    # Mistral's templates print the tools at each user turn that equals the last one,
    # so the blank turns that `alternate` inserts show only after several steps.
    "call-text": build_probes("UXTXT"),
    "call-text-result": build_probes("UXTXT", "UACTACT"),
    "user-first": build_probes("AU", "CT", "S", "SAU", "SCT"),
    "assistant-runs": build_probes("UAAU", "UAA"),
    "alternate": build_probes("UU", "UCTU", "UACTAU"),
    "missing-reasoning": (build_probe("UCT")._replace(apis=_CHAT),),
    "result-blocks": _build_block_probes(
        _USER, _CALL, _RESULT | {"content": build_text_blocks(2, "T")}, tools=TOOLS
    ),
    "system-blocks": build_probes("KU"),
}
