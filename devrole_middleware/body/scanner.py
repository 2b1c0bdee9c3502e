"""Decodes a body into records with one msgspec scan.

Only a Struct can be filled in one scan while its values stay undecoded, but a Struct
holds only the fields that it declares. So these Structs forbid other fields, and a body
is decoded by the first of the following that accepts it:

1. The default Structs. They declare what real clients send, and the first few other
   top-level names that were observed. No name is ever removed from them, so no client
   can slow down another by sending unusual names.
2. Cached Structs, built for earlier bodies that failed with the same errors. The error
   text is only a hint: a wrong guess costs a scan, and never changes the result.
3. A `DictRecord` for the body, and Structs for the names of its items. The body gets a
   Struct only if its errors recur: a class stays in memory until a full collection.
4. The same for the items, if their names are too many or invalid for a Struct.

The declared fields are written first and the others sorted by name, so the output does
not depend on which Structs are cached.
"""

import re
from collections.abc import Callable, Iterable, Mapping, Sequence, Set
from functools import lru_cache, partial
from typing import Any, Literal, cast

from msgspec import Raw, Struct, ValidationError, defstruct, json

from .records import (
    Block,
    Body,
    DictRecord,
    Item,
    Label,
    Record,
    build_record,
    encode_json,
    get_fields,
    to_record,
)
from .values import (
    ABSENT,
    DECODE_ERRORS,
    MAX_ITEM_COUNT,
    Fields,
    Value,
    build_item_count_error,
    decode_list,
    decode_object,
    get_json_type,
)

type _Decoder = Callable[[bytes | memoryview], Any]

_CommonBlockType = Literal["text", "tool_use", "tool_result", "thinking", "image"]

_MAX_CACHE_ENTRIES = 256
_MAX_SIGNATURE_LENGTH = 3
_MAX_EXTRA_BODY_FIELDS = 64
_MAX_EXTRA_ITEM_FIELDS = 12  # each one adds eight bytes to every item or block
# msgspec accepts no field name that JSON must escape.
_match_valid_name = re.compile(r"[ !#-\[\]-~]{1,64}").fullmatch
_match_batch = re.compile(rb"\[\s*\[").match


class Scanner:
    """Decodes the bodies of one API.

    Args:
        items_field: The field of the body that holds the conversation.
        body_names: The body fields that real clients send, beyond `body_class`'s.
        item_names: The same for `item_class`.
        labels: The item fields to decode, each with its common values.
        decodes_blocks: Decode `content` as a string or a list of `Block`. That pays
            off where the long texts are inside blocks, and so stay undecoded.

    Attributes:
        inspected_fields: The body fields that a rewrite reads.
    """

    def __init__(
        self,
        body_class: type[Body],
        item_class: type[Item],
        *,
        items_field: str = "messages",
        body_names: str,
        item_names: str = "",
        labels: Mapping[str, Iterable[object]],
        decodes_blocks: bool = False,
    ) -> None:
        self.inspected_fields = (*body_class.__struct_fields__, items_field)
        setattr(DictRecord, items_field, ABSENT)  # as `declare_record` does
        self._body_class = body_class
        self._item_class = item_class
        self._items_field = items_field
        self._body_names = (*self.inspected_fields, *body_names.split())
        self._item_names = (*item_class.__struct_fields__, *item_names.split())
        self._labels = labels
        self._decodes_blocks = decodes_blocks
        self._observed_field_names: frozenset[str] = frozenset()
        self._default_decoder: _Decoder | None = None  # built lazily, for import time
        self._decoder_cache: dict[tuple[str, ...], _Decoder] = {}
        self._seen_signatures: set[tuple[str, ...]] = set()
        self._get_items_type = lru_cache(_MAX_CACHE_ENTRIES)(
            partial(self._build_items_type, label_types=dict.fromkeys(labels, Label))
        )

    def scan_body(self, data: bytes | memoryview) -> Body:
        """Decode `data`. Its conversation is a list, a list of lists, or Raw."""
        decode = self._default_decoder or self._build_default_decoder()
        error_signature: tuple[str, ...] = ()
        while True:
            try:
                body: Body = decode(data)
            except DECODE_ERRORS as error:
                error_signature += (str(error).partition(" - at ")[0][:100],)
            else:
                if len(getattr(body, self._items_field) or ()) > MAX_ITEM_COUNT:
                    raise build_item_count_error()
                return body
            cached_decoder = self._decoder_cache.get(error_signature)
            if cached_decoder is None:
                return cast(Body, self._scan_unusual_body(data, error_signature))
            decode = cached_decoder

    def encode_body(self, body: Body | DictRecord) -> bytes:
        """Encode `body`, with its fields in the order of a Struct's."""
        if type(body) is not DictRecord:
            return encode_json(body)
        fields = get_fields(body)
        names = (*self._body_names, *sorted(fields))
        return encode_json({name: fields[name] for name in names if name in fields})

    def read_fields(self, fields: Fields) -> Body:
        """Return the body that has the top-level `fields`, Raw or Python values."""
        conversation = fields.get(self._items_field)
        if get_json_type(conversation) is list:
            items = self._read_items(decode_list(conversation))
            fields = fields | {self._items_field: items}
        return cast(Body, build_record(Body, fields))

    def _build_default_decoder(self) -> _Decoder:
        # A Literal's values are shared; a str would be built and hashed for each item.
        label_types = {
            name: Literal[tuple(value for value in values if value is not ABSENT)]
            for name, values in self._labels.items()
        }
        items_type = self._build_items_type((), (), label_types, _CommonBlockType)
        decoder = self._build_decoder(self._observed_field_names, items_type)
        self._default_decoder = decoder
        return decoder

    def _scan_unusual_body(
        self, data: bytes | memoryview, error_signature: tuple[str, ...]
    ) -> Any:
        fields = decode_object(data)
        conversation: Value = fields.get(self._items_field)
        if get_json_type(conversation) is not list or _match_batch(conversation):
            return self.read_fields(fields)
        try:
            items_type = self._get_items_type(*self._find_other_names(conversation))
            fields[self._items_field] = json.decode(conversation, type=items_type)
        except DECODE_ERRORS:
            return self.read_fields(fields)
        if self._record_signature(error_signature):
            names = frozenset(fields).difference(self._body_names)
            self._cache_decoder(error_signature, names, items_type)
        return build_record(Body, fields)

    def _record_signature(self, error_signature: tuple[str, ...]) -> bool:
        """Record `error_signature`, and return whether it was seen before."""
        if error_signature in self._seen_signatures:
            return True
        if len(self._seen_signatures) >= _MAX_CACHE_ENTRIES:
            self._seen_signatures.clear()
        if len(error_signature) <= _MAX_SIGNATURE_LENGTH:
            self._seen_signatures.add(error_signature)
        return False

    def _cache_decoder(
        self, error_signature: tuple[str, ...], names: frozenset[str], items_type: Any
    ) -> None:
        """Build the decoder of a body that has the other top-level fields `names`."""
        if not _can_declare(names, _MAX_EXTRA_BODY_FIELDS):
            return
        observed_names = names | self._observed_field_names
        if (
            len(self._observed_field_names)
            < len(observed_names)
            <= _MAX_EXTRA_BODY_FIELDS
        ):
            self._observed_field_names = observed_names
            self._default_decoder = None
        if len(self._decoder_cache) >= _MAX_CACHE_ENTRIES:
            self._decoder_cache.clear()
        self._decoder_cache[error_signature] = self._build_decoder(names, items_type)

    def _find_other_names(self, items: Raw) -> tuple[frozenset[str], frozenset[str]]:
        """Return the undeclared field names of `items`, and those of their blocks."""
        item_names: set[str] = set()
        block_names: set[str] = set()
        for item in decode_list(items):
            fields = decode_object(item)
            item_names.update(fields)
            if self._decodes_blocks and get_json_type(fields.get("content")) is list:
                for block in decode_list(fields["content"]):
                    block_names.update(decode_object(block))
        item_names.difference_update(self._item_names)
        block_names.difference_update(Block.__struct_fields__)
        for names in (item_names, block_names):
            if not _can_declare(names, _MAX_EXTRA_ITEM_FIELDS):
                raise ValidationError("no Struct can declare these field names")
        return frozenset(item_names), frozenset(block_names)

    def _build_items_type(
        self,
        item_names: Iterable[str],
        block_names: Iterable[str],
        label_types: dict[str, Any],
        block_type: Any = Label,
    ) -> Any:
        """Return the type of a conversation whose records have these other fields."""
        item_types = dict(label_types)
        if self._decodes_blocks:
            names = (*Block.__struct_fields__, *sorted(block_names))
            block_class: Any = _extend_struct(Block, names, {"type": block_type})
            item_types["content"] = str | list[block_class]
        names = (*self._item_names, *sorted(item_names))
        item_class: Any = _extend_struct(self._item_class, names, item_types)
        return list[item_class]

    def _build_decoder(self, body_names: Iterable[str], items_type: Any) -> _Decoder:
        names = (*self._body_names, *sorted(body_names))
        types = {self._items_field: items_type}
        return json.Decoder(_extend_struct(self._body_class, names, types)).decode

    def _read_items(self, values: Sequence[Value]) -> list[Any]:
        """Return the records of a conversation, or of each one in a batch."""
        item_class = self._item_class
        if not values or get_json_type(values[0]) is not list:
            return [to_record(value, item_class) for value in values]
        batch: list[Any] = []
        remaining_count = MAX_ITEM_COUNT
        for row in values:
            if get_json_type(row) is list:
                items = decode_list(row, remaining_count)
                remaining_count -= len(items)
                batch.append([to_record(item, item_class) for item in items])
            else:
                batch.append(to_record(row, item_class))
        return batch


def _can_declare(names: Set[str], max_count: int) -> bool:
    return len(names) <= max_count and all(_match_valid_name(name) for name in names)


def _extend_struct(
    base: type[Record], names: tuple[str, ...], types: dict[str, Any]
) -> type[Struct]:
    """Return a class like `base`, whose fields `names` are Raw unless in `types`."""
    # A client's name may be anything, even `__class__`, so it is never an attribute.
    known_names = {*base.__struct_fields__, *types}
    renames = {
        name if name in known_names else f"field_{index}": name
        for index, name in enumerate(names)
    }
    fields = [(attribute, types.get(attribute, Raw), ABSENT) for attribute in renames]
    # Not a subclass of `base`: each base class makes a record slower to free.
    namespace = {"core_fields": base.core_fields}
    return defstruct(
        base.__name__, fields, bases=(Record,), namespace=namespace, rename=renames
    )
