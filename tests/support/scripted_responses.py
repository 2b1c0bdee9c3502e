"""Encodes a scripted model response in each API's format, streamed or not."""

import json
from typing import NamedTuple

FINAL_ANSWER = "Scripted answer."


class ToolCall(NamedTuple):
    """A tool call. `arguments` is JSON text, which may be truncated."""

    id: str
    name: str
    arguments: str


def encode_response(api, tool_calls, *, index, input_tokens, is_streamed, reasoning=""):
    """Return the body and content type of a response.

    Args:
        tool_calls: The model's calls. With none, it replies with FINAL_ANSWER.
        index: A number that makes the response's ids unique.
        reasoning: The text that precedes the calls or the answer.
    """
    response, events = _BUILDERS[api](tool_calls, reasoning, index, input_tokens)
    if not is_streamed:
        return json.dumps(response).encode(), "application/json"
    lines = []
    for event in events:
        if "type" in event:
            lines.append(f"event: {event['type']}\n")
        lines.append(f"data: {json.dumps(event, separators=(',', ':'))}\n\n")
    if api == "chat":
        lines.append("data: [DONE]\n\n")
    return "".join(lines).encode(), "text/event-stream"


def _build_chat_response(tool_calls, reasoning, index, input_tokens):
    message = {"role": "assistant", "content": FINAL_ANSWER}
    if reasoning:
        message["reasoning_content"] = reasoning
    choice = {"index": 0, "finish_reason": "stop"}
    if tool_calls:
        choice["finish_reason"] = "tool_calls"
        message["content"] = None
        message["tool_calls"] = [
            {
                "index": call_index,
                "id": call.id,
                "type": "function",
                "function": {"name": call.name, "arguments": call.arguments},
            }
            for call_index, call in enumerate(tool_calls)
        ]
    usage = {
        "prompt_tokens": input_tokens,
        "completion_tokens": 1,
        "total_tokens": input_tokens + 1,
    }
    fields = {"id": f"chatcmpl-{index}", "created": 1, "model": "m", "usage": usage}
    response = {"object": "chat.completion", "choices": [choice | {"message": message}]}
    chunk = {
        "object": "chat.completion.chunk",
        "choices": [choice | {"delta": message}],
    }
    return fields | response, [fields | chunk]


def _build_responses_response(tool_calls, reasoning, index, input_tokens):
    """Has the events and fields of llama-server's `server-task.cpp`."""
    items = []
    if reasoning:
        content = [{"text": reasoning, "type": "reasoning_text"}]
        items.append(
            {"id": f"rs_{index}", "summary": [], "type": "reasoning"}
            | {"content": content, "encrypted_content": ""}
        )
    for call in tool_calls:
        items.append(
            {"id": f"fc_{call.id}", "type": "function_call", "status": "completed"}
            | {"arguments": call.arguments, "call_id": call.id, "name": call.name}
        )
    if not tool_calls:
        content = [{"type": "output_text", "text": FINAL_ANSWER, "annotations": []}]
        message = {"type": "message", "role": "assistant", "content": content}
        items.append(message | {"id": f"msg_{index}", "status": "completed"})
    started = {"id": f"resp_{index}", "object": "response", "status": "in_progress"}
    response = started | {
        "created_at": 1,
        "status": "completed",
        "model": "m",
        "output": items,
        "usage": {
            "input_tokens": input_tokens,
            "output_tokens": 1,
            "total_tokens": input_tokens + 1,
            "input_tokens_details": {"cached_tokens": 0},
        },
    }
    events = [
        {"type": "response.created", "response": started},
        {"type": "response.in_progress", "response": started},
    ]
    for item_index, item in enumerate(items):
        if item["type"] == "function_call":
            position = {"output_index": item_index}
            empty_call = item | {"arguments": "", "status": "in_progress"}
            delta = {"delta": item["arguments"], "item_id": item["id"]}
            events += [
                {"type": "response.output_item.added", **position, "item": empty_call},
                {"type": "response.function_call_arguments.delta", **delta, **position},
            ]
    events += [
        {"type": "response.output_item.done", "output_index": item_index, "item": item}
        for item_index, item in enumerate(items)
    ]
    events.append({"type": "response.completed", "response": response})
    return response, events


def _build_messages_response(tool_calls, reasoning, index, input_tokens):
    usage = {"input_tokens": input_tokens, "output_tokens": 1}
    message = {
        "id": f"msg_{index}",
        "type": "message",
        "role": "assistant",
        "model": "m",
        "content": [],
        "usage": usage,
    }
    blocks_and_deltas = [
        (
            {"type": "tool_use", "id": call.id, "name": call.name, "input": {}},
            {"type": "input_json_delta", "partial_json": call.arguments},
        )
        for call in tool_calls
    ] or [({"type": "text", "text": ""}, {"type": "text_delta", "text": FINAL_ANSWER})]
    if reasoning:
        block = {"type": "thinking", "thinking": "", "signature": ""}
        delta = {"type": "thinking_delta", "thinking": reasoning}
        blocks_and_deltas.insert(0, (block, delta))
    stop = {"stop_reason": "tool_use" if tool_calls else "end_turn"}

    events = [{"type": "message_start", "message": message}]
    for block_index, (block, delta) in enumerate(blocks_and_deltas):
        position = {"index": block_index}
        events += [
            {"type": "content_block_start", "content_block": block} | position,
            {"type": "content_block_delta", "delta": delta} | position,
            {"type": "content_block_stop"} | position,
        ]
    events.append({"type": "message_delta", "delta": stop, "usage": usage})
    events.append({"type": "message_stop"})
    # Agents always stream on this API, so only text is needed without streaming.
    content = [{"type": "text", "text": FINAL_ANSWER}]
    return message | {"content": content, "stop_reason": "end_turn"}, events


_BUILDERS = {
    "chat": _build_chat_response,
    "responses": _build_responses_response,
    "messages": _build_messages_response,
}
