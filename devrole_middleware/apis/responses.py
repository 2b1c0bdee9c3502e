"""OpenAI Responses. A server stores `input` with a response, but not `instructions`."""

from typing import Any

from ..body.records import (
    Block,
    Body,
    Item,
    Label,
    RawValue,
    build_record,
    declare_record,
    decode_blocks,
    get_fields,
)
from ..body.scanner import Scanner
from ..body.values import (
    ABSENT,
    Fields,
    Value,
    decode_boolean,
    decode_fields,
    decode_string,
    get_json_type,
    get_string,
    is_non_empty,
    join_paragraphs,
)
from ..conversation.content import Text, parse_content
from ..conversation.model import (
    ASSISTANT,
    EXEMPT,
    INSTRUCTION,
    NO_RECORD,
    OTHER,
    REASONING,
    RESULT,
    Attachment,
    Kind,
    Message,
    Part,
    RequestContext,
    SystemLocation,
    ToolCall,
    ToolChange,
    ToolResult,
    ToolType,
    build_message,
)
from ..policy import Policy
from .base import (
    KIND_BY_ROLE,
    Completion,
    Dialect,
    Json,
    copy_field,
    get_content_text,
    get_role_kind,
    update_record,
)
from .blocks import format_hosted_value, format_readable_json, parse_file

_BODY_NAMES = """stream stream_options parallel_tool_calls temperature top_p
    max_output_tokens max_tool_calls text include metadata client_metadata user
    prompt_cache_key top_logprobs prompt_cache_retention safety_identifier service_tier
    truncation background context_management"""

_CALL_TYPES = ("function_call", "custom_tool_call", "program", "mcp_approval_request")
_TEXT_RESULT_TYPES = (
    "function_call_output",
    "custom_tool_call_output",
    "local_shell_call_output",
    "apply_patch_call_output",
)
_OUTPUT_TYPES = {
    "function": "function_call_output",
    "custom": "custom_tool_call_output",
}
# The server runs these tools, and the call holds the outcome, so no result follows.
_HOSTED_CALL_TYPES = (
    "web_search_call",
    "file_search_call",
    "code_interpreter_call",
    "image_generation_call",
    "mcp_call",
)
_SERVER_SIDE_TYPES = (
    *_HOSTED_CALL_TYPES,
    *("mcp_list_tools", "mcp_approval_request", "mcp_approval_response"),
)
_ORDINARY_TYPES = frozenset(
    {"message", "", None, ABSENT, "reasoning", "function_call", "function_call_output"}
    | {"custom_tool_call", "custom_tool_call_output"}
)
_BOOKKEEPING_FIELDS = ("type", "id", "call_id", "status")
# These change the tools or a setting, and are not turns.
_EXEMPT_TYPES = (
    "additional_tools",
    "mcp_list_tools",
    "configuration_update",
    "current_time_reminder",
    "reasoning_deadline",
    "compaction_trigger",
)


class _KindTable(dict[object, Kind | None]):
    """Maps an item's `type` to its kind; to None if its role decides."""

    def __missing__(self, item_type: str) -> Kind:
        if item_type.endswith("_output"):
            return RESULT
        return ASSISTANT if item_type.endswith("_call") else OTHER


_TYPES_BY_KIND: dict[Kind | None, tuple[object, ...]] = {
    None: ("message", "", None, ABSENT),
    ASSISTANT: _CALL_TYPES,
    RESULT: (*_TEXT_RESULT_TYPES, "mcp_approval_response"),
    REASONING: ("reasoning",),
    OTHER: ("compaction", *_HOSTED_CALL_TYPES),
    EXEMPT: _EXEMPT_TYPES,
}
_KIND_BY_TYPE = _KindTable(
    (item_type, kind) for kind, types in _TYPES_BY_KIND.items() for item_type in types
)
_get_type_kind = _KIND_BY_TYPE.__getitem__  # `[]` is slow on a subclass of dict


@declare_record
class ResponsesBody(Body):
    type: RawValue = ABSENT
    instructions: RawValue = ABSENT
    tools: RawValue = ABSENT
    tool_choice: RawValue = ABSENT
    store: RawValue = ABSENT
    reasoning: RawValue = ABSENT
    previous_response_id: RawValue = ABSENT
    conversation: RawValue = ABSENT
    generate: RawValue = ABSENT
    prompt_cache_options: RawValue = ABSENT


@declare_record
class ResponsesItem(Item):
    core_fields = ("role", "content", "type")

    type: Label = ABSENT
    name: RawValue = ABSENT
    call_id: RawValue = ABSENT
    caller: RawValue = ABSENT
    output: RawValue = ABSENT
    id: RawValue = ABSENT
    arguments: RawValue = ABSENT
    input: RawValue = ABSENT
    summary: RawValue = ABSENT
    encrypted_content: RawValue = ABSENT


class ResponsesDialect(Dialect):
    api = "responses"
    endpoint = "/v1/responses"
    routes = ("/responses", "/responses/compact", "/responses/input_tokens")
    items_field = "input"
    scanner = Scanner(
        ResponsesBody,
        ResponsesItem,
        items_field=items_field,
        body_names=_BODY_NAMES,
        item_names="status phase namespace tools",
        labels={"type": _KIND_BY_TYPE, "role": KIND_BY_ROLE},
    )
    system_field = "instructions"
    has_system_blocks = False
    supports_websocket = True
    input_text_type = "input_text"
    output_text_type = "output_text"
    argument_types = (str,)
    effort_paths = (("reasoning", "effort"),)

    def is_request(self, frame: ResponsesBody) -> bool:
        return decode_string(frame.type) == "response.create"

    def get_items(self, body: Any) -> list[Any] | None:
        if get_json_type(body.input) is str:
            return [ResponsesItem("user", body.input, "message")]
        return super().get_items(body)

    def get_context(
        self, body: ResponsesBody, policy: Policy, is_frame: bool
    ) -> RequestContext:
        has_instructions = is_non_empty(body.instructions)
        # A WebSocket keeps its last response whatever `store` says.
        is_stored = policy.stored and (
            is_frame or decode_boolean(body.store) is not False
        )
        if not is_stored:
            system_location = SystemLocation.FIELD
        elif has_instructions:
            system_location = SystemLocation.UNSTORED_FIELD
        else:
            system_location = SystemLocation.ITEM
        is_continuation = (
            is_non_empty(body.previous_response_id)
            or is_non_empty(body.conversation)
            # Nothing can be hoisted into malformed `instructions` either.
            or (has_instructions and get_string(body.instructions) is None)
        )
        prewarm = decode_fields(body.prompt_cache_options).get("prewarm")
        is_warm_up = decode_boolean(body.generate) is False or decode_boolean(prewarm)
        return RequestContext(
            system_location,
            is_continuation,
            extends_stored=is_continuation and is_stored,
            expects_answer=not is_warm_up,
            keeps_lone_system=body.instructions is ABSENT,
        )

    def extend_system_prompt(self, body: ResponsesBody, texts: list[Text]) -> None:
        own_texts, _ = parse_content(body.instructions)
        body.instructions = join_paragraphs([text.string for text in own_texts + texts])

    def get_kind(self, item: ResponsesItem) -> Kind:
        return _get_type_kind(item.type) or get_role_kind(item.role, OTHER)

    def parse_items(
        self, items: list[ResponsesItem], start: int, end: int
    ) -> list[Part]:
        parts: list[Part] = []
        for index in range(start, end):
            item = items[index]
            item_type = item.type
            if item_type == "function_call":
                part: Part = ToolCall(
                    item,
                    index,
                    ASSISTANT,
                    ABSENT,
                    "function",
                    item.call_id,
                    item.name,
                    item.arguments,
                )
            elif item_type == "function_call_output":
                part = ToolResult(
                    item,
                    index,
                    RESULT,
                    item.output,
                    "function",
                    item.call_id,
                    item.name,
                )
            else:
                part = _parse_other_item(item, index)
            parts.append(part)
        return parts

    def write_part(self, part: Part) -> Any:
        record = part.record
        if type(part) is ToolResult:
            item_type = _OUTPUT_TYPES.get(part.tool_type) or record.type
            if record is NO_RECORD:
                return ResponsesItem(
                    type=item_type, call_id=part.call_id, output=part.content
                )
            return update_record(
                record, type=item_type, call_id=part.call_id, output=part.content
            )
        if type(part) is ToolCall:
            if part.tool_type == "custom":
                return update_record(record, call_id=part.id)
            if record.type != "function_call":  # a custom call has been converted
                record = record.__replace__(type="function_call", input=ABSENT)
            return update_record(record, call_id=part.id, arguments=part.arguments)
        assert isinstance(part, Message)
        if record is NO_RECORD:
            return ResponsesItem(part.role, part.content, "message")
        item = record.__replace__(role=part.role, content=part.content)
        return item.__replace__(type="message") if part.index is None else item

    def is_exempt(self, message: Message, media: list[Block]) -> bool:
        return message.content is ABSENT or super().is_exempt(message, media)

    def accepts_note(self, turn: Part) -> bool:
        if isinstance(turn, ToolResult):
            item = turn.record
            if turn.tool_type == "built-in" and item.type not in _TEXT_RESULT_TYPES:
                return False
            if decode_string(decode_fields(item.caller).get("type")) == "program":
                return False
        return super().accepts_note(turn)

    def requires_blocks(self, message: Message) -> bool:
        return message.role == "assistant"  # it is a replayed output message

    def parse_attachment(self, block: Block) -> Attachment | None:
        return parse_file(get_fields(block)) if block.type == "input_file" else None

    def list_functions(self, tool: Any) -> list[Json]:
        if not isinstance(tool, dict):
            return []
        members = tool.get("tools") if tool.get("type") == "namespace" else [tool]
        return [
            member
            for member in (members if isinstance(members, list) else ())
            if isinstance(member, dict) and member.get("type") == "function"
        ]

    def get_tool_name(self, tool: Value) -> str:
        fields = decode_fields(tool)
        if decode_string(fields.get("type")) in ("namespace", "mcp"):
            return ""
        return super().get_tool_name(fields)

    def extract_tool_changes(self, message: Message) -> list[ToolChange] | None:
        if message.kind is not EXEMPT:
            return super().extract_tool_changes(message)
        if message.record.type != "additional_tools":
            return None
        changes = super().extract_tool_changes(message) or []
        message.kind = INSTRUCTION
        message.role = "developer"
        message.record = ResponsesItem("developer", message.content, "message")
        message.is_changed = True
        return changes

    def convert_hosted_calls(self, parts: list[Part], is_continuation: bool) -> bool:
        is_changed = False
        call_ids = set()
        for index, part in enumerate(parts):
            item = part.record
            if item.type in _ORDINARY_TYPES:
                continue
            call_id = item.call_id if get_string(item.call_id) else item.id
            if item.type in _SERVER_SIDE_TYPES:
                parts[index] = _convert_to_text(part)
            elif item.type.endswith("_call"):
                call_ids.add(decode_string(call_id))
                parts[index] = _convert_to_function_call(part, call_id)
            elif item.type.endswith(("_call_output", "_search_output")):
                # A call that the server stores keeps its type, and so must its output.
                if is_continuation and decode_string(call_id) not in call_ids:
                    continue
                parts[index] = _convert_to_function_output(part, call_id)
            else:
                continue
            is_changed = True
        return is_changed

    def add_item_types(self, parts: list[Part]) -> bool:
        is_changed = False
        for part in parts:
            if not part.record.type and part.record.role and part.index is not None:
                part.update_fields(type="message")
                is_changed = True
        return is_changed

    def complete_reasoning(self, reasoning: Part) -> bool:
        summary = reasoning.record.summary
        has_summary = get_json_type(summary) is list
        has_content = is_non_empty(reasoning.content)
        if not has_summary:
            reasoning.update_fields(summary=[])
        if not has_content:
            strings = [get_string(block.text) or "" for block in decode_blocks(summary)]
            reasoning.set_content([Block("reasoning_text", join_paragraphs(strings))])
        return not (has_summary and has_content)

    def remove_encrypted_content(self, reasoning: Part) -> bool:
        is_encrypted = is_non_empty(reasoning.record.encrypted_content)
        if is_encrypted:
            reasoning.update_fields(encrypted_content=ABSENT)
        return is_encrypted

    def from_chat(
        self, messages: list[Json], tools: list[Json], max_tokens: int
    ) -> Json:
        items = [item for message in messages for item in _from_chat_message(message)]
        request: Json = {
            "input": items,
            "max_output_tokens": max_tokens,
            "store": False,
        }
        if tools:
            request["tools"] = [
                {"type": "function", **tool["function"]} for tool in tools
            ]
        return request

    def parse_completion(self, response: Json) -> Completion:
        text = "".join(
            get_content_text(item["content"])
            for item in response["output"]
            if item.get("type") == "message"
        )
        usage = response.get("usage") or {}
        return Completion(
            text, response.get("status") == "completed", usage.get("input_tokens") or 0
        )

    def list_advice(self, body: ResponsesBody, policy: Policy) -> list[str]:
        advice = []
        items = self.get_items(body) or []
        item_types = {getattr(item, "type", "") for item in items}
        is_repaired = "tool-declarations" in policy.repairs
        if "additional_tools" in item_types and not is_repaired:
            advice.append("--repair tool-declarations: the input has additional_tools")
        if "item_reference" in item_types:
            advice.append(
                "`store: false` in the client (in the Vercel AI SDK, "
                "providerOptions.openai.store): an item_reference needs a server that "
                "stores items"
            )
        if is_non_empty(body.previous_response_id) and not policy.stored:
            advice.append(
                "sending the whole conversation: this server keeps none for "
                "previous_response_id"
            )
        return advice


def _parse_other_item(item: ResponsesItem, index: int) -> Part:
    """Parse an `item` that is neither a function's call nor its output."""
    type_kind = _get_type_kind(item.type)
    if type_kind is None and item.role:
        kind = get_role_kind(item.role, OTHER)
        return Message(item, index, kind, item.content, item.role)
    if item.type == "custom_tool_call":
        return ToolCall(
            item,
            index,
            ASSISTANT,
            ABSENT,
            "custom",
            item.call_id,
            item.name,
            item.input,
        )
    if type_kind is RESULT:
        tool_type: ToolType = (
            "custom" if item.type == "custom_tool_call_output" else "built-in"
        )
        return ToolResult(
            item, index, RESULT, item.output, tool_type, item.call_id, item.name
        )
    message = Message(item, index, type_kind or OTHER, item.content, item.role)
    if type_kind is ASSISTANT:  # a built-in tool has a result type of its own
        message.opaque_call_ids = (decode_string(item.call_id),)
    elif item.type == "item_reference" or not (item.type or item.role):
        message.opaque_call_ids = ("",)  # a reference may stand for any call
    return message


def _get_payload(item: ResponsesItem) -> Fields:
    """Return the fields of a hosted tool's `item` that mean something to a model."""
    fields = get_fields(item)
    if item.type == "image_generation_call":
        fields.pop("result", None)  # an image in Base64
    return {name: fields[name] for name in fields if name not in _BOOKKEEPING_FIELDS}


def _convert_to_text(part: Part) -> Message:
    """Convert an item that holds both a call and its outcome, or an MCP event."""
    name = part.record.type.removesuffix("_call")
    text = format_hosted_value(_get_payload(part.record), "hosted_call", name)
    return build_message("user" if part.kind is RESULT else "assistant", text.string)


def _convert_to_function_call(part: Part, call_id: Value) -> ToolCall:
    name = part.record.type.removesuffix("_call")
    arguments = format_readable_json(_get_payload(part.record))
    item = ResponsesItem(
        type="function_call", name=name, call_id=call_id, arguments=arguments
    )
    return ToolCall(
        item, part.index, ASSISTANT, ABSENT, "function", call_id, name, arguments
    )


def _convert_to_function_output(part: Part, call_id: Value) -> ToolResult:
    output = part.record.output
    image_url = decode_fields(output).get("image_url")
    if get_string(image_url):  # a screenshot
        fields = {"type": "input_image", "image_url": image_url, "detail": "auto"}
        output = [build_record(Block, fields)]
    elif get_string(output) is None:
        output = format_readable_json(_get_payload(part.record))
    item = ResponsesItem(type="function_call_output", call_id=call_id, output=output)
    return ToolResult(item, part.index, RESULT, output, "function", call_id, ABSENT)


def _from_chat_message(message: Json) -> list[Json]:
    if "role" not in message or "tools" in message:
        return [message]
    role = message["role"]
    content = message.get("content")
    if isinstance(content, list):
        content = [_from_chat_block(block, role) for block in content]
    if role == "tool":
        call_id = copy_field(message, "tool_call_id", "call_id")
        return [{"type": "function_call_output", **call_id, "output": content}]

    items: list[Json] = []
    if message.get("reasoning_content"):
        blocks = [{"type": "reasoning_text", "text": message["reasoning_content"]}]
        items.append(
            {"type": "reasoning", "id": "rs_1", "summary": [], "content": blocks}
        )
    if content or not message.get("tool_calls"):
        items.append({"type": "message", "role": role, "content": content})
    for call in message.get("tool_calls") or ():
        call_id = copy_field(call, "id", "call_id")
        if "custom" in call:
            items.append({"type": "custom_tool_call", **call_id, **call["custom"]})
        else:
            items.append({"type": "function_call", **call_id, **call["function"]})
    return items


def _from_chat_block(block: Json, role: str) -> Json:
    if block["type"] == "file":
        return {"type": "input_file", **block["file"]}
    if block["type"] == "image_url":
        url = block["image_url"]["url"]
        return {"type": "input_image", "image_url": url, "detail": "auto"}
    return block | {"type": "output_text" if role == "assistant" else "input_text"}
