"""Emulates a server's conversion of Messages and Responses requests to chat requests.

Most render endpoints take only the chat format. An emulation covers what decides the
order and the grouping of texts. It has no validation rules: input that it cannot
convert raises one of `CONVERSION_ERRORS`.
"""

from typing import Any, ClassVar

from msgspec import json

from ...apis import DIALECTS, Json
from ...apis.base import build_chat_call, to_chat_tools

CONVERSION_ERRORS = (AttributeError, LookupError, TypeError, ValueError)


class ConverterEmulation:
    """The conversion that servers have in common. A subclass states the differences.

    Attributes:
        reasoning_field: The field of a chat message that holds its reasoning.
        puts_results_first: The `tool_result` blocks of a message precede its text.
            Otherwise they follow it, whatever the order of the blocks.
        joins_texts: Content that has only text becomes one string.
        converts_custom_calls: A Responses custom call becomes a function call.
        requires_call_ids: A Responses call or output must have a `call_id`.
        keeps_references: A result's `tool_reference` blocks reach the template.
    """

    reasoning_field: ClassVar[str] = "reasoning_content"
    puts_results_first: ClassVar[bool] = True
    joins_texts: ClassVar[bool] = False
    converts_custom_calls: ClassVar[bool] = False
    requires_call_ids: ClassVar[bool] = False
    keeps_references: ClassVar[bool] = True

    def convert_request(self, request: Json, api: str) -> Json:
        """Return the chat body for `request`, or `request` if `api` needs none."""
        if api == "messages":
            messages = self.convert_messages(request)
            tools = to_chat_tools(request.get("tools") or [], "input_schema")
        elif api == "responses":
            messages = self.convert_input(request)
            tools = to_chat_tools(request.get("tools") or [], "parameters")
        else:
            return request
        payload: Json = {"messages": messages}
        if tools:
            payload["tools"] = tools
        effort_level = DIALECTS[api].get_effort_level(request)
        if effort_level:
            payload["reasoning_effort"] = effort_level
        return payload

    def convert_messages(self, request: Json) -> list[Json]:
        """Return the chat messages for the Messages `request`."""
        messages = []
        if request.get("system"):
            system_prompt = join_texts(_convert_parts(request["system"]))
            messages.append({"role": "system", "content": system_prompt})
        for message in request["messages"]:
            if isinstance(message["content"], list):
                messages += self._convert_blocks(message["role"], message["content"])
            else:
                messages.append(message)
        return messages

    def convert_input(self, request: Json) -> list[Json]:
        """Return the chat messages for the Responses `request`."""
        messages: list[Json] = []
        if request.get("instructions"):
            messages.append({"role": "system", "content": request["instructions"]})
        items = request["input"]
        if isinstance(items, str):
            items = [{"role": "user", "content": items}]
        for item in items:
            self.append_item(messages, item)
        for message in messages:
            message["content"] = self.convert_content(message.get("content"))
        return messages

    def append_item(self, messages: list[Json], item: Json) -> None:
        """Add the Responses `item` to the chat `messages`."""
        item_type = item.get("type") or "message"
        if self.converts_custom_calls and item_type.startswith("custom_tool_call"):
            item_type = item_type.replace("custom_tool", "function")
            arguments = json.encode({"input": item.get("input")}).decode()
            item = item | {"arguments": arguments}
        if not self.requires_call_ids:
            item = {"call_id": ""} | item
        if item_type == "function_call":
            call = build_chat_call(item["call_id"], item["name"], item["arguments"])
            self._add_to_turn(messages, "tool_calls", [call])
        elif item_type == "function_call_output":
            messages.append(_build_result(item["call_id"], item["output"]))
        elif item_type == "reasoning":
            reasoning = self.get_reasoning(item)
            if reasoning:
                self._add_to_turn(messages, self.reasoning_field, reasoning)
        elif item["role"] == "assistant":
            self._add_to_turn(messages, "content", _convert_parts(item["content"]))
        else:
            messages.append({"role": item["role"], "content": item["content"]})

    def get_reasoning(self, item: Json) -> str:
        """Return the text that the template gets for the Responses reasoning `item`."""
        return join_texts(item.get("content") or item["summary"])

    def continues_turn(self, turn: Json, field: str) -> bool:
        """Return whether an item that sets `field` joins the assistant `turn`."""
        return True

    def convert_content(self, content: Any) -> str | list[Json]:
        """Convert Messages or Responses `content` to chat content."""
        if isinstance(content, str):
            return content
        parts = _convert_parts(content)
        if not parts or (self.joins_texts and _has_only_text(parts)):
            return join_texts(parts)
        return parts

    def _convert_blocks(self, role: str, blocks: list[Json]) -> list[Json]:
        message: Json = {"role": role, "content": self.convert_content(blocks)}
        results = []
        for block in blocks:
            if block["type"] == "tool_result":
                parts = _convert_parts(block.get("content"))
                if not self.keeps_references:
                    parts = [part for part in parts if part["type"] != "tool_reference"]
                content = join_texts(parts) if _has_only_text(parts) else parts
                results.append(_build_result(block["tool_use_id"], content))
            elif block["type"] == "tool_use":
                # Servers differ on an input that is not an object, so that raises.
                arguments = json.encode({**(block.get("input") or {})}).decode()
                call = build_chat_call(block["id"], block["name"], arguments)
                _append_to_field(message, "tool_calls", [call])
            elif block["type"] == "thinking":
                _append_to_field(message, self.reasoning_field, block["thinking"])
        if message == {"role": role, "content": ""}:
            return results
        return [*results, message] if self.puts_results_first else [message, *results]

    def _add_to_turn(self, messages: list[Json], field: str, value: Any) -> None:
        is_turn_open = messages and messages[-1]["role"] == "assistant"
        if not (is_turn_open and self.continues_turn(messages[-1], field)):
            messages.append({"role": "assistant"})
        _append_to_field(messages[-1], field, value)


def join_texts(parts: list[Json]) -> str:
    return "".join(part.get("text", "") for part in parts)


def _append_to_field(message: Json, field: str, value: Any) -> None:
    if field in message:
        message[field] += value
    else:
        message[field] = value


def _has_only_text(parts: list[Json]) -> bool:
    return all("text" in part for part in parts)


def _build_result(call_id: str, content: Any) -> Json:
    return {"role": "tool", "tool_call_id": call_id, "content": content}


def _convert_parts(content: Any) -> list[Json]:
    """Return the texts and images of `content`, in any API's format, as chat parts."""
    if isinstance(content, str):
        return [{"type": "text", "text": content}]
    parts = []
    for block in content or ():
        if block["type"] in ("text", "input_text", "output_text"):
            parts.append({"type": "text", "text": block["text"]})
        elif block["type"] in ("image", "input_image"):
            url = block.get("image_url") or block["source"].get("url")
            url = url or "data:{media_type};base64,{data}".format_map(block["source"])
            parts.append({"type": "image_url", "image_url": {"url": url}})
        elif block["type"] == "tool_reference":
            parts.append({"type": "tool_reference", "name": block["tool_name"]})
    return parts
