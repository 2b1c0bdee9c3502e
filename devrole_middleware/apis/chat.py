"""OpenAI Chat Completions."""

from collections.abc import Callable
from types import NoneType
from typing import Any, ClassVar

from ..body.records import (
    Block,
    Body,
    Item,
    Label,
    RawValue,
    Record,
    build_record,
    create_list_decoder,
    declare_record,
    get_fields,
    is_malformed,
    to_record,
)
from ..body.scanner import Scanner
from ..body.values import (
    ABSENT,
    Value,
    decode_fields,
    get_json_type,
    is_non_empty,
    is_null,
)
from ..conversation.model import (
    ASSISTANT,
    NO_RECORD,
    OTHER,
    RESULT,
    Attachment,
    Kind,
    Message,
    Part,
    ToolCall,
    ToolResult,
    ToolType,
)
from .base import (
    KIND_BY_ROLE,
    Completion,
    Dialect,
    Json,
    get_content_text,
    update_record,
    write_message,
)
from .blocks import parse_file

# OpenAI's fields, then those of vLLM, llama.cpp and the gateways.
_BODY_NAMES = """stream stream_options parallel_tool_calls temperature top_p
    max_tokens max_completion_tokens stop n seed user presence_penalty frequency_penalty
    logit_bias logprobs top_logprobs response_format verbosity store metadata
    service_tier prompt_cache_key safety_identifier top_k min_p repetition_penalty
    thinking provider"""
CHAT_KIND_BY_ROLE: dict[object, Kind] = {
    **KIND_BY_ROLE,
    "tool": RESULT,
    "function": RESULT,
}
_MESSAGE_KINDS = frozenset(KIND_BY_ROLE.values())
# Servers read these as strings, and fail on null.
_STRING_FIELDS = ("name", "tool_call_id", "reasoning_content", "reasoning")


@declare_record
class ChatBody(Body):
    tools: RawValue = ABSENT
    tool_choice: RawValue = ABSENT
    reasoning: RawValue = ABSENT
    reasoning_effort: RawValue = ABSENT
    chat_template_kwargs: RawValue = ABSENT
    add_generation_prompt: RawValue = ABSENT
    continue_final_message: RawValue = ABSENT


@declare_record
class ChatItem(Item):
    name: RawValue = ABSENT
    tool_calls: RawValue = ABSENT
    tool_call_id: RawValue = ABSENT
    function_call: RawValue = ABSENT
    reasoning_content: RawValue = ABSENT
    reasoning: RawValue = ABSENT


@declare_record
class _Function(Record):
    name: RawValue = ABSENT
    arguments: RawValue = ABSENT


@declare_record
class _Call(Record):
    core_fields = ("type",)

    type: Label = ABSENT
    id: RawValue = ABSENT
    function: _Function = ABSENT
    index: RawValue = ABSENT


_decode_calls = create_list_decoder(_Call)


class ChatDialect(Dialect):
    """Chat Completions.

    Attributes:
        result_name_field: The field of a tool message that names its tool.
        has_call_types: A call with no `type` is in a deprecated format.
    """

    api = "chat"
    endpoint = "/v1/chat/completions"
    routes: ClassVar[tuple[str, ...]] = (
        "/chat/completions",
        "/chat/completions/batch",
        "/invocations",  # SageMaker's route in vLLM and SGLang
        # So that a token count agrees with the real request:
        "/chat/completions/input_tokens",
        "/tokenize",
        "/apply-template",
    )
    scanner = Scanner(
        ChatBody,
        ChatItem,
        body_names=_BODY_NAMES,
        item_names="cache_control",
        labels={"role": CHAT_KIND_BY_ROLE},
    )
    supports_batches = True
    argument_types: ClassVar[tuple[type, ...]] = (str, dict)  # transformers takes both
    reasoning_fields: ClassVar[tuple[str, ...]] = ("reasoning_content", "reasoning")
    may_require_reasoning = True
    effort_paths: ClassVar[tuple[tuple[str, ...], ...]] = (
        ("reasoning_effort",),
        ("reasoning", "effort"),
        ("chat_template_kwargs", "reasoning_effort"),
    )
    result_name_field: ClassVar[str] = "name"
    has_call_types: ClassVar[bool] = True

    def cancel_prefill(self, body: Any) -> bool:
        if not is_non_empty(body.continue_final_message):
            return True
        if self.is_batch(body):  # its conversations share the fields
            return False
        body.continue_final_message = ABSENT
        body.add_generation_prompt = ABSENT
        return True

    def get_kind(self, item: ChatItem) -> Kind:
        return CHAT_KIND_BY_ROLE.get(item.role, OTHER)

    def parse_items(self, items: list[ChatItem], start: int, end: int) -> list[Part]:
        parts: list[Part] = []
        for index in range(start, end):
            item = items[index]
            kind = CHAT_KIND_BY_ROLE.get(item.role, OTHER)
            if kind in _MESSAGE_KINDS and item.tool_calls is ABSENT:
                parts.append(Message(item, index, kind, item.content, item.role))
            elif kind is RESULT:
                tool_type: ToolType = "function" if item.role == "tool" else "legacy"
                name = getattr(item, self.result_name_field)
                result = ToolResult(
                    item, index, kind, item.content, tool_type, item.tool_call_id, name
                )
                parts.append(result)
            elif kind is ASSISTANT:
                parts.append(self._parse_call_message(item, index))
            elif kind is OTHER and (not item.role or is_non_empty(item.tool_calls)):
                parts.append(_build_opaque_message(item, index, kind))
            else:
                parts.append(Message(item, index, kind, item.content, item.role))
        return parts

    def _parse_call_message(self, item: ChatItem, index: int) -> Message:
        """Parse an assistant's `item`. If one call cannot be read, all are opaque."""
        calls = []
        for record in _decode_calls(item.tool_calls):
            function: Any = record.function
            if type(function) is not _Function:
                function = to_record({} if function is ABSENT else function, _Function)
                if is_malformed(record) or is_malformed(function):
                    return _build_opaque_message(item, index, ASSISTANT)
            call = ToolCall(
                record,
                None,
                ASSISTANT,
                ABSENT,
                "function",
                record.id,
                function.name,
                function.arguments,
            )
            if record.type != "function" or function.name is ABSENT:
                self._classify_call(call)
            calls.append(call)
        if calls or get_json_type(item.tool_calls) in (list, NoneType):
            return Message(item, index, ASSISTANT, item.content, item.role, calls)
        return _build_opaque_message(item, index, ASSISTANT)

    def _classify_call(self, call: ToolCall) -> None:
        """Set the type of a `call` that is not plainly a function's."""
        record = call.record
        custom = decode_fields(get_fields(record).get("custom"))
        if record.type == "custom" and custom and self.has_call_types:
            call.tool_type = "custom"
            call.name = custom.get("name", ABSENT)
            call.arguments = custom.get("input", ABSENT)
        elif call.name is ABSENT:
            call.tool_type = "built-in"
        elif not record.type and self.has_call_types:
            call.tool_type = "legacy"

    def write_part(self, part: Part) -> Any:
        if type(part) is not Message:
            assert type(part) is ToolResult
            return self._write_result(part)
        item = write_message(part, part.content)
        if part.calls:
            calls = [self._write_call(call) for call in part.calls]
            return build_record(ChatItem, get_fields(item) | {"tool_calls": calls})
        if part.kind is ASSISTANT and self._parse_call_message(part.record, 0).calls:
            return item.__replace__(tool_calls=ABSENT)  # they have moved
        return item

    def _write_result(self, result: ToolResult) -> Any:
        role = "function" if result.tool_type == "legacy" else "tool"
        if result.record is not NO_RECORD:
            return update_record(
                result.record,
                role=role,
                content=result.content,
                tool_call_id=result.call_id,
            )
        item = ChatItem(role, result.content, tool_call_id=result.call_id)
        is_named = result.call_id is ABSENT or self.result_name_field != "name"
        if is_named and is_non_empty(result.name):
            return build_record(
                item, get_fields(item) | {self.result_name_field: result.name}
            )
        return item

    def _write_call(self, call: ToolCall) -> Any:
        record = call.record
        if not call.is_changed:
            return record
        if call.tool_type not in ("function", "legacy"):
            return update_record(record, id=call.id)
        fields = get_fields(record)
        function = to_record(fields.get("function", {}), _Function)
        if record.type == "custom" and "custom" in fields and self.has_call_types:
            function = to_record(fields.pop("custom"), _Function).__replace__(
                input=ABSENT
            )
            fields["type"] = "function"
        elif call.tool_type == "function" and not record.type and self.has_call_types:
            fields["type"] = "function"
        function = update_record(function, arguments=call.arguments)
        return update_record(build_record(_Call, fields), id=call.id, function=function)

    def parse_attachment(self, block: Block) -> Attachment | None:
        if block.type != "file":
            return None
        return parse_file(decode_fields(get_fields(block).get("file")))

    def list_functions(self, tool: Any) -> list[Json]:
        if isinstance(tool, dict) and "function" in tool:
            tool = tool["function"]
        return super().list_functions(tool)  # transformers also takes bare functions

    def get_tool_name(self, tool: Value) -> str:
        fields = decode_fields(tool)
        definition = fields.get("function", fields.get("custom", fields))
        return super().get_tool_name(definition)

    def build_tool_choice(self, name: str) -> Json:
        return {"tool_choice": {"type": "function", "function": {"name": name}}}

    def remove_invalid_fields(self, parts: list[Part]) -> bool:
        is_changed = False
        for part in parts:
            item = part.record
            if (
                item.name is not ABSENT
                or item.reasoning_content is not ABSENT
                or item.reasoning is not ABSENT
                or (item.tool_call_id is not ABSENT and is_null(item.tool_call_id))
            ):
                is_changed |= _remove_null_strings(part)
            if item.tool_calls is ABSENT or part.calls:
                continue
            if get_json_type(item.tool_calls) is list and not is_non_empty(
                item.tool_calls
            ):
                part.update_fields(tool_calls=ABSENT)
                is_changed = True
        return is_changed

    def get_legacy_call(self, message: Message) -> ToolCall | None:
        value = message.record.function_call
        if value is ABSENT or not decode_fields(value):
            return None
        function = to_record(value, _Function)
        record = build_record(_Call, {"type": "function", "function": value})
        return ToolCall(
            record,
            None,
            ASSISTANT,
            ABSENT,
            "function",
            ABSENT,
            function.name,
            function.arguments,
        )

    def convert_function_messages(
        self, parts: list[Part], derive_id: Callable[[int], str]
    ) -> bool:
        is_changed = False
        call_count = 0
        call_id = ABSENT  # of the call that awaits its result
        for part in parts:
            if type(part) is ToolResult:
                if part.tool_type == "legacy":
                    part.tool_type = "function"
                    part.call_id = call_id if part.call_id is ABSENT else part.call_id
                    part.is_changed = is_changed = True
            elif part.kind is ASSISTANT:
                call_id = ABSENT
                if part.record.function_call is ABSENT or part.opaque_call_ids:
                    continue
                assert isinstance(part, Message)
                call = self.get_legacy_call(part)
                if call:
                    call_id = derive_id(call_count)
                    call_count += 1
                    call.set_id(call_id)
                    part.calls = [*part.calls, call]
                    part.update_fields(function_call=ABSENT)
                    is_changed = True
        return is_changed

    def from_chat(
        self, messages: list[Json], tools: list[Json], max_tokens: int
    ) -> Json:
        request = {"messages": messages, "max_tokens": max_tokens}
        return request | {"tools": tools} if tools else request

    def to_chat(self, request: Json) -> tuple[list[Json], list[Json]]:
        return request["messages"], request.get("tools") or []

    def parse_completion(self, response: Json) -> Completion:
        choice = response["choices"][0]
        usage = response.get("usage") or {}
        is_complete = choice.get("finish_reason") not in ("error", "content_filter")
        return Completion(
            get_content_text(choice["message"].get("content")),
            is_complete,
            usage.get("prompt_tokens") or 0,
        )


def _build_opaque_message(item: ChatItem, index: int, kind: Kind) -> Message:
    """Build the message of an `item` that may have calls with any id."""
    return Message(item, index, kind, item.content, item.role, opaque_call_ids=("",))


def _remove_null_strings(part: Part) -> bool:
    is_changed = False
    for name in _STRING_FIELDS:
        value = getattr(part.record, name)
        if value is not ABSENT and is_null(value):
            part.update_fields(**{name: ABSENT})
            is_changed = True
    return is_changed
