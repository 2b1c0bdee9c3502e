"""Seeded random conversations, valid on their API, with a marker in each text."""

import random
from itertools import count

from devrole_middleware.apis import DIALECTS
from devrole_middleware.fitting.probes import (
    TOOLS,
    build_call_id,
    build_calls,
    build_marker,
    build_text_blocks,
    find_markers,
)

_ROLES = {"s": "system", "d": "developer", "u": "user", "a": "assistant", "t": "tool"}


def generate_request(seed, api, *, has_tools=True):
    """Generate a request for `api`, less `model`, with an output limit of one token."""
    rng = random.Random(f"{seed} {api}")
    messages = _generate_messages(rng, api, has_tools)
    has_calls = any("tool_calls" in message for message in messages)
    request = DIALECTS[api].from_chat(messages, TOOLS if has_calls else [], 1)
    if api == "messages" and rng.random() < 0.7:
        request["messages"] = _merge_user_messages(request["messages"])
    if api == "responses" and rng.random() < 0.4:
        request = {"instructions": build_marker(0, "s")} | request
    return request


def find_prompt_error(request, prompt, placement):
    """Return what is wrong with `prompt`, or an empty string.

    Each text must occur once. An instruction that follows a model turn must not
    precede that turn, because moving it would invalidate the prefix cache. Only a
    developer message under the `placement` `hoist` is exempt.
    """
    markers = sorted(find_markers(request), key=_get_marker_index)
    rendered_markers = find_markers(prompt)
    if sorted(rendered_markers) != sorted(markers):
        lost_markers = sorted(set(markers) - set(rendered_markers))
        return f"lost: {lost_markers}" if lost_markers else "repeats a text"
    instruction_codes = "s" if placement == "hoist" else "sd"
    model_turn_offset = 0
    for marker in markers:
        role_code = marker[-2]
        if role_code == "a":
            model_turn_offset = prompt.index(marker)
        elif (
            role_code in instruction_codes and prompt.index(marker) < model_turn_offset
        ):
            return f"lifted: {marker}"
    return ""


def _get_marker_index(marker):
    return int(marker.removeprefix("mark")[:-2])


def _generate_messages(rng, api, has_tools):
    messages = []
    indexes = count(1)

    def add_message(code, **fields):
        index = next(indexes)
        content = build_marker(index, code)
        if code in "sdu" and rng.random() < 0.25:
            content = build_text_blocks(index, code)
        messages.append({"role": _ROLES[code], "content": content, **fields})

    def add_instructions(probability):
        while rng.random() < probability:
            add_message("s" if api == "messages" else rng.choice("sd"))

    def add_tool_round():
        call_ids = [build_call_id(next(indexes)) for _ in range(rng.choice([1, 1, 2]))]
        text = build_marker(next(indexes), "a") if rng.random() < 0.3 else ""
        messages.append(build_calls(*call_ids, content=text))
        for call_id in call_ids:
            add_message("t", tool_call_id=call_id)
        if rng.random() < 0.2:
            add_message("u")
        add_instructions(0.3)

    add_instructions(0.55)
    if rng.random() < 0.1:
        add_message("a")
    for turn_index in range(rng.randint(1, 3)):
        if turn_index:
            for _ in range(rng.choice([1, 1, 1, 2])):
                add_message("a")
            add_instructions(0.25)
        for _ in range(rng.choice([1, 1, 1, 2])):
            add_message("u")
            add_instructions(0.2)
        while has_tools and rng.random() < 0.4:
            add_tool_round()
    return messages


def _merge_user_messages(messages):
    """Join adjacent user messages, so that results and text share one message."""
    merged_messages = []
    for message in messages:
        previous = merged_messages[-1] if merged_messages else {"role": None}
        if message["role"] == previous["role"] == "user":
            previous["content"] = _get_blocks(previous) + _get_blocks(message)
        else:
            merged_messages.append(message)
    return merged_messages


def _get_blocks(message):
    content = message["content"]
    return [{"type": "text", "text": content}] if isinstance(content, str) else content
