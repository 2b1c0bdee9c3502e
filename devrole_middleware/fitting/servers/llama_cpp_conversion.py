"""How llama-server converts Messages and Responses requests to the chat format.

This follows `tools/server/server-chat.cpp`. Where builds differ, it follows the
stricter one, so that the resulting policy holds for both.
"""

from ...conversion import Json
from ...conversion.base import build_chat_call
from .base import ConversionError
from .blocks import (
    build_chat_payload,
    build_image_part,
    build_text_part,
    build_tool_message,
    convert_text_and_images,
    convert_tool_uses,
    get_effort,
    get_open_assistant_message,
    join_text_blocks,
    join_thinking_blocks,
    list_blocks,
    list_input_items,
)


def convert_messages_request(request: Json) -> Json:
    messages = []
    if request.get("system") is not None:
        system_prompt = join_text_blocks(request["system"])
        messages.append({"role": "system", "content": system_prompt})
    for message in request["messages"]:
        if isinstance(message.get("content"), list):
            messages += _convert_blocks(message["role"], message["content"])
        elif "content" in message or message["role"] != "assistant":
            messages.append(message)
    effort = get_effort(request, "output_config")
    return build_chat_payload(messages, request, "input_schema", effort)


def _convert_blocks(role: str, blocks: list[Json]) -> list[Json]:
    """Convert one message. Its text precedes its results, whatever their order."""
    message: Json = {"role": role, "content": convert_text_and_images(blocks) or ""}
    if calls := convert_tool_uses(blocks):
        message["tool_calls"] = calls
    if reasoning := join_thinking_blocks(blocks):
        message["reasoning_content"] = reasoning
    messages = [message] if message["content"] or calls or reasoning else []

    for block in list_blocks(blocks, "tool_result"):
        content = block.get("content")
        if list_blocks(content, "image"):
            content = convert_text_and_images(block["content"])
        else:
            content = join_text_blocks(content)
        messages.append(build_tool_message(block.get("tool_use_id"), content))
    return messages


def convert_responses_request(request: Json) -> Json:
    """Convert `request`. Adjacent assistant items become one message."""
    if request.get("previous_response_id"):
        raise ConversionError("llama.cpp does not support previous_response_id")
    messages: list[Json] = []
    for item in list_input_items(request):
        item_type, role = item.get("type"), item.get("role")
        if role in ("user", "system", "developer"):
            parts = _convert_parts(item.get("content"), "input_image")
            messages.append({"role": role, "content": parts})
        elif role == "assistant" and item_type == "message":
            parts = _convert_parts(item.get("content") or [], "output_text", "refusal")
            get_open_assistant_message(messages).setdefault("content", []).extend(parts)
        elif item_type == "function_call":
            fields = [item.get(name) for name in ("call_id", "name", "arguments")]
            if not all(isinstance(field, str) for field in fields):
                raise ConversionError("call_id, name and arguments must be strings")
            message = get_open_assistant_message(messages)
            message.setdefault("tool_calls", []).append(build_chat_call(*fields))
        elif item_type == "function_call_output" and item.get("call_id") is not None:
            output = item.get("output")
            if not isinstance(output, str):
                output = _convert_parts(output)
            messages.append(build_tool_message(item["call_id"], output))
        elif item_type == "reasoning" and isinstance(item.get("summary"), list):
            if not item.get("content"):
                raise ConversionError("a reasoning item must have content")
            message = get_open_assistant_message(messages)
            message.setdefault("content", [])
            message["reasoning_content"] = item["content"][0]["text"]
        else:
            raise ConversionError("llama.cpp cannot determine the type of an item")
    effort = get_effort(request, "reasoning")
    return build_chat_payload(messages, request, "parameters", effort)


def _convert_parts(content: object, *other_types: str) -> list[Json]:
    """Convert `content`, whose parts may be `input_text` or one of `other_types`."""
    if isinstance(content, str):
        return [build_text_part(content)]
    if not isinstance(content, list):
        raise ConversionError("content must be a string or an array")
    parts = []
    for part in content:
        if part.get("type") not in ("input_text", *other_types):
            raise ConversionError("llama.cpp does not support this type of part here")
        if part["type"] == "input_image":
            parts.append(build_image_part(part["image_url"]))
        elif part["type"] == "refusal":
            parts.append(part)
        else:
            parts.append(build_text_part(part["text"]))
    return parts
