"""OpenAI Responses. A server stores `input` with a response, but not `instructions`."""

from collections.abc import Sequence

from msgspec import Raw

from ...policy import Policy
from ..content import (
    Text,
    get_escaped_text,
    join_as_string,
    parse_content,
    parse_result_content,
)
from ..conversation import Instruction, RequestContext, SystemLocation, Turn, TurnKind
from ..records import (
    ABSENT,
    NULL,
    Block,
    Body,
    Content,
    Item,
    Label,
    decode_fields,
    decode_string,
    is_non_empty,
)
from ..scanner import Scanner
from .base import ROLE_CODES, BaseDialect

BLOCK_RESULT_TYPES = ("function_call_output", "custom_tool_call_output")

_BODY_NAMES = """stream stream_options tool_choice parallel_tool_calls temperature top_p
    max_output_tokens max_tool_calls text include metadata client_metadata user
    prompt_cache_key top_logprobs prompt_cache_retention safety_identifier service_tier
    truncation background context_management"""

_TRUE = Raw(b"true")
_FALSE = Raw(b"false")
_CALL_TYPES = ("function_call", "custom_tool_call", "program", "mcp_approval_request")
_TEXT_RESULT_TYPES = (
    *BLOCK_RESULT_TYPES,
    "local_shell_call_output",
    "apply_patch_call_output",
)
# The server runs these tools, and the call holds the outcome, so no result follows.
_HOSTED_CALL_TYPES = (
    "web_search_call",
    "file_search_call",
    "code_interpreter_call",
    "image_generation_call",
    "mcp_call",
)
# These change the tools or a setting, and are not turns.
_EXEMPT_TYPES = (
    "additional_tools",
    "mcp_list_tools",
    "configuration_update",
    "current_time_reminder",
    "reasoning_deadline",
    "compaction_trigger",
)


class _TypeCodes(dict[object, str]):
    """Maps an item's `type` to its code; to an empty string if its role decides."""

    def __missing__(self, item_type: str) -> str:
        if item_type.endswith("_output"):
            return "T"
        return "C" if item_type.endswith("_call") else "R"


_TYPES_BY_CODE: dict[str, tuple[object, ...]] = {
    "": ("message", "", None, ABSENT),
    "C": _CALL_TYPES,
    "T": (*_TEXT_RESULT_TYPES, "mcp_approval_response"),
    "R": ("reasoning", "compaction", *_HOSTED_CALL_TYPES),
    "x": _EXEMPT_TYPES,
}
_TYPE_CODES = _TypeCodes(
    (item_type, code) for code, types in _TYPES_BY_CODE.items() for item_type in types
)


class ResponsesBody(Body):
    type: Raw = ABSENT
    instructions: Content = ABSENT
    tools: Raw = ABSENT
    store: Raw = ABSENT
    reasoning: Raw = ABSENT
    previous_response_id: Raw = ABSENT
    conversation: Raw = ABSENT
    generate: Raw = ABSENT
    prompt_cache_options: Raw = ABSENT


class ResponsesItem(Item):
    type: Label = ABSENT
    call_id: Raw = ABSENT
    caller: Raw = ABSENT
    output: Content = ABSENT
    id: Raw = ABSENT
    arguments: Raw = ABSENT
    input: Raw = ABSENT
    summary: Raw = ABSENT
    encrypted_content: Raw = ABSENT


class ResponsesDialect(BaseDialect[ResponsesBody, ResponsesItem]):
    api = "responses"
    endpoint = "/v1/responses"
    routes = ("/responses", "/responses/compact", "/responses/input_tokens")
    items_field = "input"
    item_class = ResponsesItem
    scanner = Scanner(
        ResponsesBody,
        ResponsesItem,
        items_field=items_field,
        body_names=_BODY_NAMES,
        item_names="status phase namespace",
        labels={"type": _TYPE_CODES, "role": ROLE_CODES},
    )
    system_field = "instructions"
    supports_system_blocks = False
    supports_websocket = True

    def is_request(self, frame: ResponsesBody) -> bool:
        return decode_string(frame.type) == "response.create"

    def coerce_items(self, value: Raw) -> list[ResponsesItem] | None:
        if get_escaped_text(value) is None:
            return None
        return [self.build_message("user", value)]

    def get_context(
        self, body: ResponsesBody, policy: Policy, *, is_frame: bool
    ) -> RequestContext:
        has_instructions = is_non_empty(body.instructions)
        # A WebSocket keeps its last response whatever `store` says.
        if not (policy.stored and (is_frame or body.store != _FALSE)):
            system_location = SystemLocation.FIELD
        elif has_instructions:
            system_location = SystemLocation.UNSTORED_FIELD
        else:
            system_location = SystemLocation.ITEM
        is_continuation = (
            is_non_empty(body.previous_response_id)
            or is_non_empty(body.conversation)
            # Nothing can be hoisted into malformed `instructions` either.
            or (has_instructions and get_escaped_text(body.instructions) is None)
        )
        is_warm_up = (
            body.generate == _FALSE
            or decode_fields(body.prompt_cache_options).get("prewarm") == _TRUE
        )
        return RequestContext(
            system_location,
            is_continuation,
            expects_answer=not is_warm_up,
            keeps_lone_system=body.instructions is ABSENT,
            extends_stored=is_continuation
            and system_location is not SystemLocation.FIELD,
        )

    def get_role_sequence(self, items: list[ResponsesItem]) -> str:
        get_type_code = _TYPE_CODES.__getitem__  # `[]` is slow on a subclass of dict
        return "".join(
            [
                get_type_code(item.type) or ROLE_CODES.get(item.role, "R")
                for item in items
            ]
        )

    def is_exempt(self, item: ResponsesItem, media: list[Block]) -> bool:
        return item.content is ABSENT or super().is_exempt(item, media)

    def parse_turn(self, items: list[ResponsesItem], index: int) -> Turn:
        item = items[index]
        if not _TYPE_CODES[item.type]:
            return super().parse_turn(items, index)
        if item.type not in _TEXT_RESULT_TYPES or (
            item.caller
            and decode_string(decode_fields(item.caller).get("type")) == "program"
        ):
            return Turn(TurnKind.RESULT, item)
        return Turn(TurnKind.RESULT, item, parse_result_content(item.output))

    def get_tool_call_ids(self, item: ResponsesItem) -> Sequence[str]:
        if _TYPE_CODES[item.type] == "C":
            return [decode_string(item.call_id)]
        is_reference = item.type == "item_reference" or not (item.type or item.role)
        return [""] if is_reference else []  # a reference may stand for any call

    def supports_result_blocks(self, result: ResponsesItem) -> bool:
        return result.type in BLOCK_RESULT_TYPES

    def get_text_type(self, role: Label) -> str:
        return "output_text" if role == "assistant" else "input_text"

    def build_message(self, role: str, content: Content = NULL) -> ResponsesItem:
        return ResponsesItem(role, content, type="message")

    def extend_system_prompt(
        self,
        body: ResponsesBody,
        instructions: list[Instruction],
        context: RequestContext,
    ) -> bool:
        if context.system_location is SystemLocation.ITEM:
            # llama.cpp makes a system message even of empty `instructions`.
            body.instructions = ABSENT
            return False
        texts, _ = parse_content(body.instructions)
        for instruction in instructions:
            texts += instruction.texts
        body.instructions = join_as_string([text.escaped for text in texts])
        return True

    def append_to_result(self, result: Turn, note: Text) -> None:
        item: ResponsesItem = result.item  # type: ignore[assignment]
        item.output = self._join_to_result(result, note)
