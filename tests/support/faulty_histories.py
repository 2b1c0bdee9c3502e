"""Tool histories that need every repair, for the benchmarks and the stress tests."""

import json

from devrole_middleware import Policy
from devrole_middleware.policy import REPAIR_NAMES

EVERY_REPAIR = Policy(alternate=True, repairs=REPAIR_NAMES)

_IMAGE_URL = "data:image/png;base64,AAAA"
_TRUNCATED_ARGUMENTS = '{"cmd": "cat modu'


def build_calls(api, call_ids, arguments='{"cmd": "ls"}', text=""):
    """Return one assistant turn that calls each of `call_ids`."""
    message = {"role": "assistant", "content": text}
    if api == "responses":
        call = {"type": "function_call", "name": "shell", "arguments": arguments}
        calls = [call | {"call_id": call_id} for call_id in call_ids]
        return [message, *calls] if text else calls
    if api in ("messages", "ollama") and arguments != _TRUNCATED_ARGUMENTS:
        arguments = json.loads(arguments)
    if api == "messages":
        call = {"type": "tool_use", "name": "shell", "input": arguments}
        blocks = [{"type": "text", "text": text}] if text else []
        blocks += [call | {"id": call_id} for call_id in call_ids]
        return [message | {"content": blocks}]
    call = {"type": "function", "function": {"name": "shell", "arguments": arguments}}
    return [message | {"tool_calls": [call | {"id": id_} for id_ in call_ids]}]


def build_results(api, call_ids, content="ok"):
    if api == "responses":
        result = {"type": "function_call_output", "output": content}
        return [result | {"call_id": call_id} for call_id in call_ids]
    if api == "messages":
        result = {"type": "tool_result", "content": content}
        blocks = [result | {"tool_use_id": call_id} for call_id in call_ids]
        return [{"role": "user", "content": blocks}]
    result = {"role": "tool", "content": content}
    return [result | {"tool_call_id": call_id} for call_id in call_ids]


def build_faulty_steps(api, index):
    """Return tool calls with each fault that a repair handles, for step `index`."""
    first, second, third, fourth, fifth = (f"{name}{index:08}" for name in "abcde")
    if api == "responses":
        image = {"type": "input_image", "image_url": _IMAGE_URL}
        summary = [{"type": "summary_text", "text": "Think."}]
        reasoning = [{"type": "reasoning", "summary": summary}]
        legacy_call = [
            {"type": "custom_tool_call", "call_id": fifth, "name": "a", "input": "b"},
            {"type": "custom_tool_call_output", "call_id": fifth, "output": "ok"},
        ]
    else:
        image = {"type": "image_url", "image_url": {"url": _IMAGE_URL}}
        blocks = [{"type": "thinking", "thinking": "Think."}]
        reasoning = [{"role": "assistant", "content": blocks}]
        legacy_call = []
    if api == "messages":
        image = {"type": "image", "source": {"type": "url", "url": _IMAGE_URL}}
    if api == "chat":
        legacy_call = [
            {"role": "assistant", "function_call": {"name": "a", "arguments": "{}"}},
            {"role": "function", "name": "a", "content": "ok"},
        ]
    return [
        *reasoning,
        *build_calls(api, [first, second], text="Two calls."),
        *build_results(api, [second, first]),
        *build_calls(api, ["repeated-id"], _TRUNCATED_ARGUMENTS),
        *build_results(api, ["repeated-id"]),
        *build_calls(api, [third]),
        *build_results(api, [third], [image]),
        *legacy_call,
        *build_calls(api, [fourth]),
        {"role": "user", "content": "The call was interrupted."},
    ]
