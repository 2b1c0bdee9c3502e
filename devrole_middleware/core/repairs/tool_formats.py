"""How each API stores tool calls and results.

A call or a result is a record of the request itself: an item, a block, or an element
of `tool_calls`. The repairs read and write those records only through a `ToolFormat`.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence, Set
from itertools import pairwise
from operator import attrgetter
from typing import Any, ClassVar, cast

from msgspec import Raw, Struct, json

from ..builders import MessageBuilder
from ..content import join_contents
from ..dialects import DIALECTS, Dialect
from ..dialects.chat import ChatItem
from ..dialects.responses import BLOCK_RESULT_TYPES, ResponsesItem
from ..fields import merge_values
from ..records import (
    ABSENT,
    DECODE_ERRORS,
    NULL,
    Block,
    Content,
    Fields,
    Item,
    copy_with_fields,
    decode_blocks,
    decode_list,
    get_other_fields,
    is_non_empty,
)
from .raw_values import (
    EMPTY_STRING,
    encode_raw,
    has_text,
    set_path,
    to_readable_content,
)

type Record = Any  # a call or a result, whose type depends on the API

# Every piece of a split turn needs these. Without `weight`, masked text is trained on.
_SHARED_FIELDS = ("name", "weight")
MAX_COPIED_BYTES = 128  # of a value that is written many times


class ToolHistory(Struct, gc=False):
    """The calls and results of a conversation, in the order in which they were sent.

    Attributes:
        item_codes: For each item, its role code; or a C for each call in it; or a T for
            each result in it, with a U for each of its other blocks.
        is_paired, exchanges: The cached results of `is_correctly_paired` and
            `parse_exchanges`.
    """

    item_codes: Sequence[str]
    calls: list[Record]
    results: list[Record]
    is_paired: bool | None = None
    exchanges: list[Any] | None = None


class ToolFormat(ABC):
    """Reads and writes the calls and results of one API.

    Attributes:
        has_string_arguments: A call's arguments are JSON inside a string.
        has_call_items: Each call is an item, which servers merge with adjacent text.
    """

    dialect: ClassVar[Dialect]
    call_id_field: ClassVar[str] = "id"
    arguments_field: ClassVar[str] = "arguments"
    result_id_field: ClassVar[str]
    result_name_field: ClassVar[str] = "name"
    output_field: ClassVar[str] = "content"
    has_string_arguments: ClassVar[bool] = True
    has_call_items: ClassVar[bool] = False

    def __init__(self) -> None:
        self.get_call_id: Callable[[Record], Raw] = attrgetter(self.call_id_field)
        self.get_name: Callable[[Record], Raw] = attrgetter("name")
        self.get_arguments: Callable[[Record], Raw] = attrgetter(self.arguments_field)
        self.get_result_id: Callable[[Record], Raw] = attrgetter(self.result_id_field)
        self.get_output: Callable[[Record], Content] = attrgetter(self.output_field)

    @abstractmethod
    def scan_items(self, items: list[Item], role_sequence: str) -> ToolHistory:
        """Find the calls and results. An item with unreadable calls gets the code R."""

    @abstractmethod
    def build_result(self, call: Record, output: Content) -> Record:
        """Build the result of `call`."""

    def is_function_call(self, call: Record) -> bool:
        return True

    def set_call_field(
        self,
        items: list[Item],
        history: ToolHistory,
        name: str,
        values: Mapping[int, Raw],
    ) -> None:
        """Set the field `name` of the calls whose indexes are the keys of `values`."""
        for index, value in values.items():
            setattr(history.calls[index], name, value)

    def set_output(self, result: Record, output: Content) -> None:
        setattr(result, self.output_field, output)

    def join_results(self, results: list[Record]) -> Record:
        """Return one result with the outputs of all `results`."""
        outputs = [to_readable_content(self.get_output(each)) for each in results]
        text_type = self.dialect.get_text_type("user")
        self.set_output(results[0], join_contents(outputs, text_type))
        return results[0]

    def remove_results(self, item: Item, record_ids: Set[int]) -> Item | None:
        """Return `item` without the results whose `id()` is in `record_ids`."""
        return None if id(item) in record_ids else item

    def build_result_items(self, results: list[Record], fields: Fields) -> list[Item]:
        """Return the items that hold `results`. A new message gets `fields`."""
        return results

    def split_calls(self, item: Item) -> list[Item]:
        """Split `item` into one item for each of its calls."""
        return [item]

    def split_text(self, item: Item) -> tuple[Item, Item] | None:
        """Split `item` into its text and its calls; None if it has no text."""
        return None

    def find_calls_with_text(self, items: list[Item]) -> Iterator[Item]:
        """Yield the messages that have both calls and text."""
        for item in self._exclude_lone_calls(items):
            if has_text(item.content) and self.scan_items([item], "A").calls:
                yield item

    def _exclude_lone_calls(self, items: list[Item]) -> list[Item]:
        """Return the assistant messages that may have content beside a call."""
        return []


class _Function(Struct, frozen=True, gc=False):
    name: Raw = ABSENT
    arguments: Raw = ABSENT


class _ChatCall(Struct, gc=False):
    id: Raw = ABSENT
    type: str | None = None
    function: _Function = _Function()


_decode_chat_calls = json.Decoder(list[_ChatCall] | None).decode


class ChatToolFormat(ToolFormat):
    dialect = DIALECTS["chat"]
    result_id_field = "tool_call_id"

    def __init__(self) -> None:
        super().__init__()
        self.get_name = attrgetter("function.name")
        self.get_arguments = attrgetter("function.arguments")

    def scan_items(self, items: list[Item], role_sequence: str) -> ToolHistory:
        item_codes = list(role_sequence)
        calls: list[Record] = []
        results = []
        for index, item in enumerate(cast(list[ChatItem], items)):
            if item.role == "tool":
                results.append(item)
            elif item.role == "function":
                item_codes[index] = "U"  # it has no id, so it answers no listed call
            elif item.tool_calls is not ABSENT and item.role == "assistant":
                try:
                    item_calls = _decode_chat_calls(item.tool_calls) or ()
                except DECODE_ERRORS:
                    item_codes[index] = "R"
                else:
                    calls += item_calls
                    item_codes[index] = "C" * len(item_calls) or "A"
        return ToolHistory(item_codes, calls, results)

    def is_function_call(self, call: Record) -> bool:
        return call.function.name is not ABSENT

    def set_call_field(
        self,
        items: list[Item],
        history: ToolHistory,
        name: str,
        values: Mapping[int, Raw],
    ) -> None:
        start = 0
        for item, codes in zip(items, history.item_codes, strict=True):
            if "C" not in codes:
                continue
            indexes = range(start, start + len(codes))
            start = indexes.stop
            if values.keys().isdisjoint(indexes):
                continue
            message = cast(ChatItem, item)
            calls = decode_list(message.tool_calls)
            for position, index in enumerate(indexes):
                if index in values:
                    path = ["function", name] if name == "arguments" else [name]
                    calls[position] = set_path(calls[position], path, values[index])
            message.tool_calls = encode_raw(calls)

    def build_result(self, call: Record, output: Content) -> Record:
        result = cast(ChatItem, self.dialect.build_message("tool", output))
        result.tool_call_id = _omit_empty(call.id)
        if not result.tool_call_id or self.result_name_field != "name":
            setattr(result, self.result_name_field, _omit_empty(call.function.name))
        return result

    def join_results(self, results: list[Record]) -> Record:
        for result in results:
            result.content = to_readable_content(result.content)
        builder = MessageBuilder(self.dialect, results[0], [results[0].content])
        for result in results[1:]:
            builder.merge_message(result)
        return builder.build_message()

    def split_calls(self, item: Item) -> list[Item]:
        message = cast(ChatItem, item)
        first_call, *other_calls = decode_list(message.tool_calls)
        message.tool_calls = encode_raw([first_call])
        fields = _get_shared_fields(item)
        return [item, *(self._build_calls([call], fields) for call in other_calls)]

    def split_text(self, item: Item) -> tuple[Item, Item] | None:
        if not has_text(item.content):
            return None
        message = cast(ChatItem, item)
        calls = decode_list(message.tool_calls)
        message.tool_calls = ABSENT
        return item, self._build_calls(calls, _get_shared_fields(item))

    def _exclude_lone_calls(self, items: list[Item]) -> list[Item]:
        return [
            item
            for item in cast(list[ChatItem], items)
            if item.tool_calls and item.content not in (EMPTY_STRING, NULL)
        ]

    def _build_calls(self, calls: list[Raw], fields: Fields) -> Item:
        message: Item = self.dialect.build_message("assistant", EMPTY_STRING)
        return copy_with_fields(message, fields | {"tool_calls": encode_raw(calls)})


class OllamaToolFormat(ChatToolFormat):
    dialect = DIALECTS["ollama"]
    result_name_field = "tool_name"
    has_string_arguments = False


class ResponsesToolFormat(ToolFormat):
    dialect = DIALECTS["responses"]
    call_id_field = "call_id"
    result_id_field = "call_id"
    output_field = "output"
    has_call_items = True

    def scan_items(self, items: list[Item], role_sequence: str) -> ToolHistory:
        item_codes = list(role_sequence)
        calls = []
        results = []
        for index, item in enumerate(cast(list[ResponsesItem], items)):
            code = role_sequence[index]
            if code == "C":
                if item.type == "function_call" or item.type == "custom_tool_call":
                    calls.append(item)
                else:
                    item_codes[index] = "R"  # a built-in tool has its own result type
            elif code == "T":
                if item.type in BLOCK_RESULT_TYPES:
                    results.append(item)
                else:
                    item_codes[index] = "U"
        return ToolHistory(item_codes, calls, results)

    def is_function_call(self, call: Record) -> bool:
        return bool(call.type == "function_call")

    def build_result(self, call: Record, output: Content) -> Record:
        result_type = f"{call.type}_output"
        return ResponsesItem(
            type=result_type, call_id=_omit_empty(call.call_id), output=output
        )


class MessagesToolFormat(ToolFormat):
    dialect = DIALECTS["messages"]
    arguments_field = "input"
    result_id_field = "tool_use_id"
    has_string_arguments = False

    def scan_items(self, items: list[Item], role_sequence: str) -> ToolHistory:
        item_codes = list(role_sequence)
        calls = []
        results = []
        for index, code in enumerate(role_sequence):
            if code != "A" and code != "U":
                continue
            blocks = items[index].content
            if type(blocks) is not list:
                blocks = decode_blocks(blocks)
                if blocks:  # so that a change to a block reaches the body
                    items[index].content = blocks
            codes = ""
            for block in blocks:
                if code == "A":
                    if block.type == "tool_use":
                        calls.append(block)
                        codes += "C"
                elif block.type == "tool_result":
                    results.append(block)
                    codes += "T"
                else:
                    codes += "U"
            item_codes[index] = codes or code
        return ToolHistory(item_codes, calls, results)

    def build_result(self, call: Record, output: Content) -> Record:
        result = Block("tool_result", tool_use_id=_omit_empty(call.id))
        self.set_output(result, output)
        return result

    def join_results(self, results: list[Record]) -> Record:
        for name in ("is_error", "cache_control"):
            if values := list(filter(None, map(attrgetter(name), results))):
                setattr(results[0], name, merge_values(name, values))
        return super().join_results(results)

    def remove_results(self, item: Item, record_ids: Set[int]) -> Item | None:
        blocks = decode_blocks(item.content)
        item.content = [block for block in blocks if id(block) not in record_ids]
        return item if item.content else None

    def build_result_items(self, results: list[Record], fields: Fields) -> list[Item]:
        return [copy_with_fields(self.dialect.build_message("user", results), fields)]

    def split_calls(self, item: Item) -> list[Item]:
        blocks = decode_blocks(item.content)
        ends = [i + 1 for i, block in enumerate(blocks) if block.type == "tool_use"]
        ends[-1] = len(blocks)
        item.content = blocks[: ends[0]]
        fields = _get_shared_fields(item)
        pieces = [blocks[start:end] for start, end in pairwise(ends)]
        return [item, *(self._build_calls(piece, fields) for piece in pieces)]

    def split_text(self, item: Item) -> tuple[Item, Item] | None:
        if not has_text(item.content):
            return None
        blocks = decode_blocks(item.content)
        item.content = [block for block in blocks if block.type != "tool_use"]
        calls = [block for block in blocks if block.type == "tool_use"]
        return item, self._build_calls(calls, _get_shared_fields(item))

    def _exclude_lone_calls(self, items: list[Item]) -> list[Item]:
        return [
            item
            for item in items
            if item.role == "assistant" and len(decode_blocks(item.content)) > 1
        ]

    def _build_calls(self, blocks: list[Block], fields: Fields) -> Item:
        message: Item = self.dialect.build_message("assistant", blocks)
        return copy_with_fields(message, fields)


TOOL_FORMATS: dict[str, ToolFormat] = {
    "chat": ChatToolFormat(),
    "responses": ResponsesToolFormat(),
    "messages": MessagesToolFormat(),
    "ollama": OllamaToolFormat(),
}


def _omit_empty(value: Raw) -> Raw:
    return value if is_non_empty(value) else ABSENT


def _get_shared_fields(item: Item) -> Fields:
    fields = get_other_fields(item)
    return {
        name: fields[name]
        for name in _SHARED_FIELDS
        if name in fields and len(fields[name]) <= MAX_COPIED_BYTES
    }
