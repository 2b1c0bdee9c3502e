"""The repairs of call ids: `tool-call-ids` and `short-call-ids`."""

import re
from base64 import b32encode
from collections.abc import Callable, Set
from hashlib import blake2b

from ..records import decode_string
from .base import RepairResult
from .exchanges import is_correctly_paired, parse_exchanges
from .raw_values import encode_raw
from .tool_formats import MAX_COPIED_BYTES
from .views import Conversation

_match_short_id = re.compile("[0-9A-Za-z]{9}").fullmatch


def make_call_ids_unique(conversation: Conversation) -> RepairResult | None:
    """Replace the ids that are missing or repeated."""
    return _replace_call_ids(conversation, bool)


def shorten_call_ids(conversation: Conversation) -> RepairResult | None:
    """Replace those ids, and each one that is not nine alphanumerics."""
    return _replace_call_ids(conversation, _match_short_id)


def derive_call_id(
    original_id: str, index: int, used_ids: Set[str] = frozenset()
) -> str:
    """Derive nine alphanumerics from a call's `original_id` and its `index`.

    They depend on nothing later in the conversation, so every request gets the same.
    """
    digest = f"{index} {original_id}".encode()
    while True:
        digest = blake2b(digest, digest_size=10).digest()
        call_id = b32encode(digest)[:9].decode()
        if call_id not in used_ids:
            return call_id


def _replace_call_ids(
    conversation: Conversation, is_valid: Callable[[str], object]
) -> RepairResult | None:
    tool_format = conversation.tool_format
    history = conversation.tool_history
    call_ids = conversation.call_ids
    is_unique = len(set(call_ids)) == len(call_ids)
    if is_unique and all(map(is_valid, call_ids)) and is_correctly_paired(conversation):
        return None

    used_ids: set[str] = set()
    new_ids = {}
    is_changed = False
    for exchange in parse_exchanges(conversation):
        for call in exchange.calls:
            call_id = call.id
            is_costly = len(call_id) > MAX_COPIED_BYTES and len(call.results) > 1
            if call_id in used_ids or is_costly or not is_valid(call_id):
                call_id = derive_call_id(call.id, call.index, used_ids)
                new_ids[call.index] = encode_raw(call_id)
            used_ids.add(call_id)
            for result in call.results + call.late_results:
                if decode_string(tool_format.get_result_id(result)) != call_id:
                    setattr(result, tool_format.result_id_field, encode_raw(call_id))
                    is_changed = True
    if not (is_changed or new_ids):
        return None
    items = conversation.items
    tool_format.set_call_field(items, history, tool_format.call_id_field, new_ids)
    return RepairResult([*items])
