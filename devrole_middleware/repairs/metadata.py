"""`metadata-fields`: removes top-level fields that cannot change the answer."""

from ..body.records import get_fields, set_field
from ..body.values import ABSENT, Value, decode_boolean, decode_string, is_null
from ..conversation.exchanges import Conversation
from ..policy import METADATA_FIELDS, OUTPUT_LIMIT_FIELDS

# Without `store: false`, a provider may keep the request, so it must be named.
_DEFAULT_FIELDS = frozenset(METADATA_FIELDS) - {"store", *OUTPUT_LIMIT_FIELDS}


def is_removable(name: str, value: Value) -> bool:
    """Return whether the metadata field `name` may be removed when it has `value`."""
    if name == "store":  # a client may refer to a stored response later
        return decode_boolean(value) is False
    if name == "prompt_cache_retention":  # any other value forbids a longer retention
        return decode_string(value) == "24h"
    return name not in OUTPUT_LIMIT_FIELDS


def repair_metadata_fields(conversation: Conversation) -> bool:
    """Remove each of `policy.metadata_fields`. Give an output limit its other name."""
    body = conversation.body
    fields = get_fields(body)
    is_changed = False
    for name in fields.keys() & (
        conversation.policy.metadata_fields or _DEFAULT_FIELDS
    ):
        if name in OUTPUT_LIMIT_FIELDS and conversation.dialect.api == "chat":
            [other_name] = set(OUTPUT_LIMIT_FIELDS) - {name}
            if is_null(fields.get(other_name)) and not is_null(fields[name]):
                set_field(body, other_name, fields[name])
        elif not is_removable(name, fields[name]):
            continue
        set_field(body, name, ABSENT)
        is_changed = True
    return is_changed
