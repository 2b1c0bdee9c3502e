"""Anthropic Messages. Tool calls and results are blocks of messages."""

from collections.abc import Sequence
from typing import Any

from ..body.records import (
    Block,
    Body,
    Item,
    RawValue,
    declare_record,
    decode_blocks,
    get_fields,
)
from ..body.scanner import Scanner
from ..body.values import (
    ABSENT,
    Fields,
    Value,
    decode_fields,
    decode_string,
    is_non_empty,
)
from ..conversation.content import (
    Text,
    build_text_block,
    is_readable,
    merge_values,
    parse_content,
    to_blocks,
)
from ..conversation.model import (
    ASSISTANT,
    INSTRUCTION_ROLES,
    NO_RECORD,
    OTHER,
    RESULT,
    USER,
    Attachment,
    Instruction,
    Message,
    Part,
    RequestContext,
    SystemLocation,
    ToolCall,
    ToolChange,
    ToolResult,
    UnparsedItems,
)
from ..errors import RequestError
from ..policy import Policy
from .base import (
    KIND_BY_ROLE,
    Completion,
    Dialect,
    Json,
    copy_field,
    decode_arguments,
    get_content_text,
    get_role_kind,
    write_message,
)
from .blocks import decode_base64_text, format_hosted_value

TOOL_CHANGE_TYPES = ("tool_addition", "tool_removal")

_BODY_NAMES = """max_tokens stream temperature top_p top_k stop_sequences
    metadata thinking context_management safeguards service_tier container mcp_servers
    cache_control speed anthropic_version"""
# A result that moved into a user turn would be taken for a real one.
_EXEMPT_BLOCK_TYPES = (*TOOL_CHANGE_TYPES, "tool_result")
_EMPTY_BLOCK = Block()
_ERROR_TYPES = {
    400: "invalid_request_error",
    413: "request_too_large",
    504: "timeout_error",
}


@declare_record
class MessagesBody(Body):
    system: RawValue = ABSENT
    tools: RawValue = ABSENT
    tool_choice: RawValue = ABSENT
    thread: RawValue = ABSENT
    output_config: RawValue = ABSENT


@declare_record
class MessagesItem(Item):
    name: RawValue = ABSENT
    clear_at: RawValue = ABSENT
    output_config: RawValue = ABSENT


class MessagesDialect(Dialect):
    api = "messages"
    endpoint = "/v1/messages"
    routes = ("/v1/messages", "/v1/messages/count_tokens")
    scanner = Scanner(
        MessagesBody,
        MessagesItem,
        body_names=_BODY_NAMES,
        labels={"role": KIND_BY_ROLE},
        decodes_blocks=True,
    )
    system_field = "system"
    separate_fields = ("clear_at", "output_config")
    has_developer_role = False
    schema_field = "input_schema"
    effort_paths = (("output_config", "effort"),)
    effort_levels = ("low", "medium", "high", "xhigh", "max")
    vendor = "ANTHROPIC"

    def get_context(
        self, body: MessagesBody, policy: Policy, is_frame: bool
    ) -> RequestContext:
        thread_type = decode_string(decode_fields(body.thread).get("type"))
        # Nothing can be hoisted into a malformed `system`, as in a continuation.
        is_continuation = thread_type == "continue" or not is_readable(body.system)
        return RequestContext(
            SystemLocation.FIELD,
            is_continuation,
            extends_stored=is_continuation,
            keeps_lone_system=False,
        )

    def extend_system_prompt(self, body: MessagesBody, texts: list[Text]) -> None:
        own_texts, other_blocks = parse_content(body.system)
        body.system = self.fold_texts(own_texts + texts)
        if other_blocks:
            body.system = to_blocks(body.system, "text") + other_blocks

    def parse_items(
        self, items: list[MessagesItem], start: int, end: int
    ) -> list[Part]:
        parts: list[Part] = []
        # Only its call says that a program reads a result.
        has_program_call = start > 0 and _follows_program_call(items, start)
        for index in range(start, end):
            item = items[index]
            kind = get_role_kind(item.role, OTHER)
            message = Message(item, index, kind, item.content, item.role)
            if kind is USER:
                parts += _split_results(message, not has_program_call)
                has_program_call = False
                continue
            if kind is ASSISTANT:
                has_program_call = _split_calls(message)
            elif kind is OTHER:
                blocks = decode_blocks(item.content)
                calls = [block for block in blocks if block.type == "tool_use"]
                message.opaque_call_ids = [decode_string(call.id) for call in calls]
            parts.append(message)
        return parts

    def write_parts(self, parts: list[Part]) -> list[Any]:
        items = []
        results: list[ToolResult] = []  # a run of them that share a holder
        for part in parts:
            if type(part) is ToolResult:
                if results and part.holder is not results[0].holder:
                    items.append(_write_results(results, ()))
                    results = []
                results.append(part)
                continue
            if results:
                is_holder = part is results[0].holder
                items.append(_write_results(results, part.content if is_holder else ()))
                results = []
                if is_holder:
                    continue
            if not part.is_changed:
                items.append(part.record)
            elif type(part) is UnparsedItems:
                items += part.content
            else:
                items.append(self.write_part(part))
        if results:
            items.append(_write_results(results, ()))
        return items

    def write_part(self, part: Part) -> Any:
        assert isinstance(part, Message)
        if not part.calls:
            return write_message(part, part.content)
        calls = [_write_call(call) for call in part.calls]
        return write_message(part, to_blocks(part.content, "text") + calls)

    def is_exempt(self, message: Message, media: list[Block]) -> bool:
        if any(block.type in _EXEMPT_BLOCK_TYPES for block in media):
            return True
        return super().is_exempt(message, media)

    def find_expired(self, items: list[MessagesItem]) -> set[int]:
        indexes = set()
        has_later_user = False
        is_signed = False  # a change before a signed block invalidates its signature
        for index in reversed(range(len(items))):
            item = items[index]
            if item.role == "user":
                has_later_user = True
                is_signed = False
            elif item.role == "assistant":
                is_signed = is_signed or _has_signed_block(item)
            elif (
                has_later_user
                and not is_signed
                and decode_string(item.clear_at) == "next_user_message"
            ):
                indexes.add(index)
        return indexes

    def merge_settings(
        self, body: MessagesBody, instructions: list[Instruction]
    ) -> None:
        updates: list[tuple[str, Any]] = []
        for instruction in instructions:
            value = instruction.message.record.output_config
            if value is not ABSENT and is_non_empty(value):
                updates += decode_fields(value).items()
        if updates:
            fields = {name: value for name, value in updates if is_non_empty(value)}
            body.output_config = decode_fields(body.output_config) | fields

    def requires_blocks(self, message: Message) -> bool:
        return bool(message.calls) or message.result_offset is not None

    def adopt_note_fields(self, result: ToolResult, fields: Fields) -> Fields | None:
        if "cache_control" in fields:  # the API rejects it inside the content
            fields = dict(fields)
            values = [result.record.cache_control, fields.pop("cache_control")]
            result.update_fields(cache_control=merge_values("cache_control", values))
        return fields

    def parse_attachment(self, block: Block) -> Attachment | None:
        if block.type not in ("document", "search_result", "tool_reference"):
            return None
        fields = get_fields(block)
        if block.type == "tool_reference":
            return Attachment("tool_reference", {}, fields.get("tool_name", ""))
        attributes = {"title": fields.get("title"), "context": fields.get("context")}
        if block.type == "search_result":
            attributes["source"] = block.source
            return Attachment("search_result", attributes, block.content)
        source = decode_fields(block.source)
        attributes["source"] = source.get("url")
        content = source.get("content", source.get("data"))
        if decode_string(source.get("type")) == "base64":
            media_type = decode_string(source.get("media_type"))
            content = decode_base64_text(decode_string(content), media_type)
        return Attachment("document", attributes, content)

    def require_tool_call(self, body: MessagesBody) -> None:
        fields = decode_fields(body.tool_choice) | {"type": "any"}
        del fields["name"]
        body.tool_choice = fields

    def build_tool_choice(self, name: str) -> Json:
        return {"tool_choice": {"type": "tool", "name": name}}

    def extract_tool_changes(self, message: Message) -> list[ToolChange] | None:
        changes = []
        other_blocks = []
        blocks = decode_blocks(message.content)
        for block in blocks:
            if block.type not in TOOL_CHANGE_TYPES:
                other_blocks.append(block)
                continue
            tool = decode_fields(get_fields(block).get("tool"))
            definition = tool.get("definition", ABSENT)
            # A server that lacks these blocks has no MCP connector either.
            if "server_name" not in tool:
                name = self.get_tool_name(tool.get("definition", tool))
                is_removal = block.type == "tool_removal"
                changes.append(ToolChange(name, definition, is_removal))
        if len(other_blocks) == len(blocks):
            return None
        message.set_content(other_blocks)
        return changes

    def convert_hosted_calls(self, parts: list[Part], is_continuation: bool) -> bool:
        is_changed = False
        for part in parts:
            if part.kind is not ASSISTANT:
                continue
            blocks = decode_blocks(part.content)
            for block in blocks:
                if _is_hosted_block(block):
                    part.set_content([_convert_hosted_block(old) for old in blocks])
                    is_changed = True
                    break
        return is_changed

    def from_chat(
        self, messages: list[Json], tools: list[Json], max_tokens: int
    ) -> Json:
        items = [_from_chat_message(message) for message in messages]
        request: Json = {"messages": items, "max_tokens": max_tokens}
        if len(items) > 1 and items[0]["role"] == "system":
            request["system"] = items.pop(0)["content"]
        for tool in tools:
            function = dict(tool["function"])
            if "parameters" in function:
                function["input_schema"] = function.pop("parameters")
            request.setdefault("tools", []).append(function)
        return request

    def parse_completion(self, response: Json) -> Completion:
        usage = response.get("usage") or {}
        usage_fields = (
            "input_tokens",
            "cache_read_input_tokens",
            "cache_creation_input_tokens",
        )
        return Completion(
            get_content_text(response["content"]),
            True,
            sum(usage.get(name) or 0 for name in usage_fields),
        )

    def build_auth_headers(self, api_key: str) -> dict[str, str]:
        headers = super().build_auth_headers(api_key) | {
            "anthropic-version": "2023-06-01"
        }
        return headers | ({"x-api-key": api_key} if api_key else {})

    def build_error_body(self, error: RequestError) -> Json:
        error_type = _ERROR_TYPES.get(error.status, "api_error")
        return {"type": "error", "error": {"type": error_type, "message": str(error)}}


def _split_calls(message: Message) -> bool:
    """Move the `tool_use` blocks of `message` from its content to its calls.

    Returns:
        Whether a program has made one of its calls.
    """
    calls = []
    other_blocks = []
    has_program_call = False
    for block in decode_blocks(message.content):
        if block.caller is not ABSENT and _is_program(block.caller):
            has_program_call = True
        if block.type == "tool_use":
            calls.append(
                ToolCall(
                    block,
                    None,
                    ASSISTANT,
                    ABSENT,
                    "function",
                    block.id,
                    block.name,
                    block.input,
                )
            )
        else:
            other_blocks.append(block)
    if calls:
        message.calls = calls
        message.content = other_blocks
    return has_program_call


def _split_results(message: Message, accepts_text: bool) -> list[Part]:
    """Return the results in `message`, and then `message` if it has other content."""
    parts: list[Any] = []
    other_blocks: list[Block] = []
    for block in decode_blocks(message.content):
        if block.type == "tool_result":
            message.result_offset = offset = len(other_blocks)
            parts.append(
                ToolResult(
                    block,
                    message.index,
                    RESULT,
                    block.content,
                    "function",
                    block.tool_use_id,
                    block.name,
                    message,
                    offset,
                    accepts_text,
                )
            )
        else:
            other_blocks.append(block)
    if not parts:
        return [message]
    message.content = other_blocks
    if other_blocks:
        parts.append(message)
    return parts


def _write_results(results: list[ToolResult], other_blocks: Sequence[Block]) -> Any:
    """Return the user message that holds `results`, among `other_blocks`."""
    blocks: list[Block] = []
    offset = 0
    is_changed = False
    for result in results:
        if result.offset > offset:
            blocks += other_blocks[offset : result.offset]
            offset = result.offset
        block = result.record
        if result.is_changed:
            block = (_EMPTY_BLOCK if block is NO_RECORD else block).__replace__(
                type="tool_result", tool_use_id=result.call_id, content=result.content
            )
            is_changed = True
        blocks.append(block)
    if other_blocks:
        blocks += other_blocks[offset:]
    holder = results[0].holder
    if holder is None:
        return Item("user", blocks)
    if is_changed or holder.is_changed:
        return write_message(holder, blocks)
    return holder.record


def _write_call(call: ToolCall) -> Any:
    if not call.is_changed:
        return call.record
    return call.record.__replace__(id=call.id, input=call.arguments)


def _is_hosted_block(block: Block) -> bool:
    return (block.type or "").endswith(("_tool_use", "_tool_result"))


def _convert_hosted_block(block: Block) -> Block:
    """Return `block`, or a text block if it is a hosted tool's call or result."""
    if not _is_hosted_block(block):
        return block
    name, is_result, _ = str(block.type).partition("_tool_result")
    if is_result:
        text = format_hosted_value(block.content, "hosted_result", name)
    else:
        text = format_hosted_value(block.input, "hosted_call", block.name)
    if block.cache_control is not ABSENT:
        text.fields = {"cache_control": block.cache_control}
    return build_text_block("text", text)


def _has_signed_block(item: MessagesItem) -> bool:
    return any(
        block.type == "redacted_thinking" or is_non_empty(block.signature)
        for block in decode_blocks(item.content)
    )


def _follows_program_call(items: list[MessagesItem], index: int) -> bool:
    """Return whether a program has made a call in the turn before `index`."""
    index -= 1
    while index > 0 and items[index].role in INSTRUCTION_ROLES:
        index -= 1
    for block in decode_blocks(items[index].content):
        if block.caller is not ABSENT and _is_program(block.caller):
            return True
    return False


def _is_program(caller: Value) -> bool:
    return decode_string(decode_fields(caller).get("type")) not in ("", "direct")


def _from_chat_message(message: Json) -> Json:
    content = message.get("content")
    if isinstance(content, list):
        content = [_from_chat_block(block) for block in content]
    if message["role"] == "tool":
        result_id = copy_field(message, "tool_call_id", "tool_use_id")
        result = {"type": "tool_result", **result_id, "content": content}
        return {"role": "user", "content": [result]}
    if not (message.get("tool_calls") or message.get("reasoning_content")):
        return {"role": message["role"], "content": content}

    blocks = []
    reasoning = message.get("reasoning_content")
    if reasoning:
        blocks.append({"type": "thinking", "thinking": reasoning, "signature": ""})
    if isinstance(content, list):
        blocks += content
    elif content:
        blocks.append({"type": "text", "text": content})
    for call in message.get("tool_calls") or ():
        blocks.append(
            {
                "type": "tool_use",
                **copy_field(call, "id", "id"),
                "name": call["function"]["name"],
                "input": decode_arguments(call["function"]["arguments"]),
            }
        )
    return {"role": message["role"], "content": blocks}


def _from_chat_block(block: Json) -> Json:
    if block["type"] != "image_url":
        return block
    header, _, data = block["image_url"]["url"].partition(";base64,")
    media_type = header.removeprefix("data:")
    source = {"type": "base64", "media_type": media_type, "data": data}
    return {"type": "image", "source": source}
