"""Anthropic Messages. Tool calls and results are blocks of messages."""

from collections.abc import Sequence, Set

from msgspec import Raw

from ...policy import Policy
from ..content import (
    Text,
    append_media,
    is_appendable,
    is_readable,
    join_contents,
    parse_content,
    parse_result_content,
)
from ..conversation import Instruction, RequestContext, SystemLocation, Turn, TurnKind
from ..fields import merge_values, update_json_object
from ..records import (
    ABSENT,
    NULL,
    Block,
    Body,
    Content,
    Fields,
    Item,
    decode_blocks,
    decode_fields,
    decode_string,
    is_non_empty,
)
from ..scanner import Scanner
from .base import ROLE_CODES, BaseDialect

TOOL_CHANGE_TYPES = ("tool_addition", "tool_removal")

_BODY_NAMES = """max_tokens stream tool_choice temperature top_p top_k stop_sequences
    metadata thinking context_management safeguards service_tier container mcp_servers
    cache_control speed anthropic_version"""
# A result that moved into a user turn would be taken for a real one.
_EXEMPT_BLOCK_TYPES = (*TOOL_CHANGE_TYPES, "tool_result")


class MessagesBody(Body):
    system: Content = ABSENT
    tools: Raw = ABSENT
    thread: Raw = ABSENT
    output_config: Raw = ABSENT


class MessagesItem(Item):
    clear_at: Raw = ABSENT
    output_config: Raw = ABSENT


class MessagesDialect(BaseDialect[MessagesBody, MessagesItem]):
    api = "messages"
    endpoint = "/v1/messages"
    routes = ("/v1/messages", "/v1/messages/count_tokens")
    item_class = MessagesItem
    scanner = Scanner(
        MessagesBody,
        MessagesItem,
        body_names=_BODY_NAMES,
        labels={"role": ROLE_CODES},
        decodes_blocks=True,
    )
    system_field = "system"
    nests_results = True
    has_developer_role = False

    def get_context(
        self, body: MessagesBody, policy: Policy, *, is_frame: bool
    ) -> RequestContext:
        thread_type = decode_string(decode_fields(body.thread).get("type"))
        # Nothing can be hoisted into a malformed `system`, as in a continuation.
        is_continuation = thread_type == "continue" or not is_readable(body.system)
        return RequestContext(
            SystemLocation.FIELD,
            is_continuation,
            keeps_lone_system=False,
            extends_stored=is_continuation,
        )

    def is_exempt(self, item: MessagesItem, media: list[Block]) -> bool:
        if any(block.type in _EXEMPT_BLOCK_TYPES for block in media):
            return True
        return super().is_exempt(item, media)

    def get_instruction_fields(self, item: MessagesItem) -> Fields:
        fields = super().get_instruction_fields(item)
        fields.pop("clear_at", None)
        fields.pop("output_config", None)
        return fields

    def find_expired_indexes(
        self, items: list[MessagesItem], role_sequence: str
    ) -> Set[int]:
        if not any(item.clear_at for item in items):
            return set()
        signed_indexes = _find_signed_indexes(items)
        last_user_index = max(role_sequence.rfind("U"), 0)
        return {
            index
            for index in range(last_user_index)
            if items[index].clear_at is not ABSENT
            and decode_string(items[index].clear_at) == "next_user_message"
            and index not in signed_indexes
        }

    def parse_turn(self, items: list[MessagesItem], index: int) -> Turn:
        item = items[index]
        blocks = decode_blocks(item.content)
        kind = TurnKind.RESULT
        for block in reversed(blocks):
            if block.type == "tool_result":
                if _is_program_result(items, index):
                    return Turn(kind, item, None, blocks, block)
                content = parse_result_content(block.content or NULL)
                return Turn(kind, item, content, blocks, block)
            kind = TurnKind.RESULT_AND_USER
        content = item.content if is_appendable(item.content) else None
        return Turn(TurnKind.USER, item, content, blocks)

    def get_tool_call_ids(self, item: MessagesItem) -> Sequence[str]:
        blocks = decode_blocks(item.content)
        return [decode_string(block.id) for block in blocks if block.type == "tool_use"]

    def merge_settings(
        self, body: MessagesBody, items: list[MessagesItem], indexes: list[int]
    ) -> None:
        updates = [
            items[index].output_config
            for index in indexes
            if index >= 0
            and items[index].output_config is not ABSENT
            and is_non_empty(items[index].output_config)
        ]
        if updates:
            body.output_config = update_json_object(body.output_config, updates)

    def extend_system_prompt(
        self,
        body: MessagesBody,
        instructions: list[Instruction],
        context: RequestContext,
    ) -> bool:
        texts, media = parse_content(body.system)
        for instruction in instructions:
            texts += instruction.texts
        body.system = append_media(self.fold_texts(texts), media, "text")
        return True

    def append_to_result(self, result: Turn, note: Text) -> None:
        block = result.result_block
        if "cache_control" in note.fields:  # the API rejects it inside the content
            fields = dict(note.fields)
            values = [block.cache_control or NULL, fields.pop("cache_control")]
            block.cache_control = merge_values("cache_control", values)
            note = Text(note.escaped, fields)
        content = join_contents((result.content or NULL, note), "text")
        block.content = content  # type: ignore[assignment]
        result.item.content = result.blocks


def _is_program_result(items: list[MessagesItem], index: int) -> bool:
    """Return whether a program reads the result at `index`. Only its call says so."""
    index -= 1
    while index > 0 and items[index].role == "system":
        index -= 1
    if index < 0:
        return False
    for block in decode_blocks(items[index].content):
        if block.caller is not ABSENT:
            caller_type = decode_string(decode_fields(block.caller).get("type"))
            if caller_type not in ("", "direct"):
                return True
    return False


def _find_signed_indexes(items: list[MessagesItem]) -> set[int]:
    """Return the indexes that a signed thinking block follows, before a user turn."""
    indexes = set()
    is_signed = False
    for index in reversed(range(len(items))):
        item = items[index]
        if item.role == "user":
            is_signed = False
        for block in decode_blocks(item.content) if item.role == "assistant" else ():
            is_signed |= block.type == "redacted_thinking" or is_non_empty(
                block.signature
            )
        if is_signed:
            indexes.add(index)
    return indexes
