"""A conversation, and its exchanges, in which each tool result is paired with its call.

An *exchange* is one turn of the model, which may be several parts, and the client's
parts up to the model's next turn. The first exchange may have no turn of the model.
"""

from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any

from msgspec import Struct

from ..body.values import ABSENT, decode_string
from ..policy import Policy
from ..report import ChangeLog
from .content import merge_fields
from .model import (
    EXEMPT,
    INSTRUCTION,
    MODEL_KINDS,
    RESULT,
    USER,
    Message,
    Part,
    RequestContext,
    ToolCall,
    ToolResult,
    build_message,
)

if TYPE_CHECKING:
    from ..apis import Dialect

PAIRED_TYPES = frozenset({"function", "custom"})


class Exchange(Struct, gc=False):
    """One exchange. Each side includes the instructions among its parts.

    Attributes:
        late_results: The results in it that answer a call of an earlier exchange, each
            after that call.
        orphans: The results in it whose call is not earlier in the request.
        is_opaque: Some results may belong to calls that cannot be read, so nothing may
            be moved.
    """

    model: list[Part]
    client: list[Part]
    calls: list[ToolCall]
    late_results: Sequence[tuple[ToolCall, ToolResult]] = ()
    orphans: Sequence[ToolResult] = ()
    is_opaque: bool = False

    def list_results(self) -> list[ToolResult]:
        """List the client's results that can be paired with a call, as sent."""
        return [
            part
            for part in self.client
            if type(part) is ToolResult and part.tool_type in PAIRED_TYPES
        ]

    def put_results_first(self, results: list[ToolResult]) -> None:
        """Start the client's parts with `results`, which may be among them already."""
        holder = self.remove_results(results)
        for result in results:
            result.holder = holder
        self.client[:0] = results

    def remove_results(self, results: Iterable[ToolResult]) -> Message | None:
        """Remove `results` from the client's parts, and from their holders.

        Returns:
            A new holder with the fields of those that are now empty, if they had any.
        """
        removed_results = set(results)
        self.client = [part for part in self.client if part not in removed_results]
        nested_results = [result for result in removed_results if result.holder]
        if not nested_results:
            return None
        old_holders: dict[Any, None] = {}
        for result in sorted(nested_results, key=lambda result: result.index or 0):
            old_holders[result.holder] = None
            result.holder = None
            result.offset = 0
        used_holders = {result.holder for result in self.list_results()}
        field_sets = []
        for holder in old_holders:
            holder.is_changed = True
            if holder not in used_holders:
                holder.result_offset = None
                field_sets.append({} if holder.content else holder.get_fields())
        fields = merge_fields(field_sets)
        return build_message("user", [], fields) if fields else None


class Conversation(Struct, gc=False):
    """One conversation, with its request.

    Attributes:
        body: A copy of the request's body, whose fields may be set.
        items: The items as they were sent.
        parts: Assign it only through `set_parts`.
    """

    dialect: Dialect
    body: Any
    items: list[Any]
    parts: list[Part]
    policy: Policy
    context: RequestContext
    changes: ChangeLog
    _pairing: _Pairing | None = None

    @property
    def exchanges(self) -> list[Exchange]:
        return self._get_pairing().exchanges

    @property
    def irregular_exchanges(self) -> list[Exchange]:
        """The exchanges whose results do not simply follow their calls, id for id."""
        return self._get_pairing().irregular_exchanges

    @property
    def calls(self) -> list[ToolCall]:
        return self._get_pairing().calls

    def set_parts(self, parts: list[Part]) -> None:
        self.parts = parts
        self._pairing = None

    def apply_exchanges(self) -> None:
        """Set `parts` to those of the exchanges, after a repair has edited these."""
        parts: list[Part] = []
        for exchange in self.exchanges:
            parts += exchange.model
            parts += exchange.client
        self.set_parts(parts)

    def is_exempt(self, part: Part) -> bool:
        """Return whether `part` is neither a turn nor an instruction that can move."""
        if type(part) is Message and part.kind is INSTRUCTION:
            return self.dialect.parse_instruction(part) is None
        return part.kind is EXEMPT

    def _get_pairing(self) -> _Pairing:
        if self._pairing is None:
            self._pairing = _Pairing(self.parts)
        return self._pairing


class _Pairing:
    """Groups `parts` into exchanges, and pairs each result with its call.

    A result belongs to the call with its id. Calls that share an id take its results in
    order. A result with no id is paired by its tool's name, or else by position.
    """

    def __init__(self, parts: list[Part]) -> None:
        self.exchanges, self.irregular_exchanges = _pair_in_order(parts)
        self.calls = [call for exchange in self.exchanges for call in exchange.calls]
        # Decoding every id is slow, so these are filled only when a result needs them.
        self._earlier_calls: dict[str, ToolCall] = {}
        self._opaque_ids: set[str] = set()
        self._indexed_exchange: Exchange | None = None
        self._unindexed_exchanges = iter(self.exchanges)
        for exchange in self.irregular_exchanges:
            self._pair_by_id(exchange)

    def _pair_by_id(self, exchange: Exchange) -> None:
        calls_by_id: dict[str, list[ToolCall]] = {}
        for call in reversed(exchange.calls):
            call.results = []
            calls_by_id.setdefault(decode_string(call.id), []).append(call)
        anonymous_calls = calls_by_id.pop("", [])
        other_results = []
        for result in exchange.client:
            if type(result) is not ToolResult:
                continue
            stack = calls_by_id.get(decode_string(result.call_id))
            if stack and result.tool_type in PAIRED_TYPES:
                call = stack.pop() if len(stack) > 1 else stack[0]
                call.results.append(result)
            else:
                other_results.append(result)
        if other_results:
            self._pair_other_results(exchange, other_results, anonymous_calls)

    def _pair_other_results(
        self,
        exchange: Exchange,
        results: list[ToolResult],
        anonymous_calls: list[ToolCall],
    ) -> None:
        """Pair or classify the `results` whose id no call of `exchange` has."""
        anonymous_results = []
        exchange.late_results = late_results = []
        exchange.orphans = orphans = []
        for result in results:
            if result.tool_type not in PAIRED_TYPES:
                continue
            call_id = decode_string(result.call_id)
            if not call_id and exchange.calls:
                anonymous_results.append(result)
                continue
            self._index_calls(exchange)
            if call_id and call_id in self._earlier_calls:
                late_results.append((self._earlier_calls[call_id], result))
            elif anonymous_calls:  # only the result has kept the id
                anonymous_calls.pop().results.append(result)
            elif self._is_orphan(call_id):
                orphans.append(result)
        _pair_by_name(exchange.calls, anonymous_results)
        if any(part.opaque_call_ids for part in exchange.model):
            result_count = sum(part.kind is RESULT for part in exchange.client)
            paired_count = sum(len(call.results) for call in exchange.calls)
            exchange.is_opaque = result_count > paired_count

    def _index_calls(self, last_exchange: Exchange) -> None:
        """Index the calls before `last_exchange`, and the opaque ids up to its own."""
        while self._indexed_exchange is not last_exchange:
            if self._indexed_exchange is not None:
                for call in self._indexed_exchange.calls:
                    self._earlier_calls[decode_string(call.id)] = call
            exchange = self._indexed_exchange = next(self._unindexed_exchanges)
            for part in exchange.model:
                self._opaque_ids.update(part.opaque_call_ids)
            if not all(decode_string(call.id) for call in exchange.calls):
                self._opaque_ids.add("")

    def _is_orphan(self, call_id: str) -> bool:
        if not call_id:
            return not self._earlier_calls and not self._opaque_ids
        return call_id not in self._opaque_ids and "" not in self._opaque_ids


def _pair_in_order(parts: list[Part]) -> tuple[list[Exchange], list[Exchange]]:
    """Group `parts` into exchanges, and pair the results that follow their calls.

    Returns:
        All the exchanges, and those whose calls and results do not match id for id.
    """
    model: list[Part] = []
    client: list[Part] = []
    calls: list[ToolCall] = []
    exchanges = [Exchange(model, client, calls)]
    irregular_exchanges = []
    is_model_turn = False
    paired_count = 0  # or -1 after a result that does not match
    for part in parts:
        if type(part) is ToolResult:
            offset = len(client)
            if (
                offset < len(calls)
                and part.call_id == calls[offset].id
                and part.call_id is not ABSENT
                and part.tool_type in PAIRED_TYPES
                and not part.offset
            ):
                calls[offset].results = [part]
                paired_count += 1
            else:
                paired_count = -1
            client.append(part)
            is_model_turn = False
        elif part.kind not in MODEL_KINDS:
            client.append(part)
            if part.kind is USER:
                is_model_turn = False
        else:
            if not is_model_turn:
                if paired_count != len(calls):
                    irregular_exchanges.append(exchanges[-1])
                model, client, calls = [], [], []
                exchanges.append(Exchange(model, client, calls))
                is_model_turn = True
                paired_count = 0
            elif client:  # only instructions have followed the model's last part
                model += client
                client.clear()
            model.append(part)
            if type(part) is ToolCall:
                calls.append(part)
            else:
                calls += part.calls
    if paired_count != len(calls):
        irregular_exchanges.append(exchanges[-1])
    return exchanges, irregular_exchanges


def _pair_by_name(calls: list[ToolCall], results: list[ToolResult]) -> None:
    """Give each of `results` to an unanswered call: by name, or else by position."""
    calls_by_name: dict[str, list[ToolCall]] = {}
    for call in reversed(calls):
        if not call.results:
            calls_by_name.setdefault(decode_string(call.name), []).append(call)
    unnamed_results = []
    for result in results:
        stack = calls_by_name.get(decode_string(result.name))
        if stack:
            stack.pop().results.append(result)
        else:
            unnamed_results.append(result)
    unanswered_calls = (call for call in calls if not call.results)
    for result in unnamed_results:
        next(unanswered_calls, calls[-1]).results.append(result)
