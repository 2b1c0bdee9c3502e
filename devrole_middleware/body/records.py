"""Records: the JSON objects of a request, with their fields as attributes.

The scanner decodes a body into Structs, whose values stay `Raw` but for the labels,
`role` and `type`. Any other object, including every Python mapping, becomes a
`DictRecord`, which has the same attributes. A record of a request is never modified.
"""

from collections.abc import Callable, Mapping, Sequence
from types import NoneType
from typing import TYPE_CHECKING, Any, ClassVar, final

from msgspec import Raw, Struct, UnsetType, json
from msgspec.structs import astuple

from .values import (
    ABSENT,
    DECODE_ERRORS,
    NO_FIELDS,
    Fields,
    Value,
    decode_fields,
    decode_list,
    get_json_type,
    is_non_empty,
)

Label = str | None | UnsetType
if TYPE_CHECKING:
    RawValue = Value
else:
    RawValue = Raw  # what a scan stores; a writer may store any value

_LABEL_NAMES = frozenset({"role", "type"})
_LABEL_TYPES = (str, NoneType, UnsetType)
_decode_label = json.Decoder(str | None).decode


@final
class DictRecord:
    """A record whose `__dict__` is the object's own dict of fields.

    Attributes:
        core_fields: See `Record`.
        original: What to write for this record; ABSENT to write its fields. A
            malformed value is an original with no fields.
    """

    __slots__ = ("__dict__", "core_fields", "original")

    def __init__(
        self, fields: Fields, core_fields: tuple[str, ...], original: Value = ABSENT
    ) -> None:
        self.__dict__ = fields
        self.core_fields = core_fields
        self.original = original

    def __replace__(self, /, **changes: Value) -> DictRecord:
        return DictRecord(self.__dict__ | changes, self.core_fields)


class Record(Struct, gc=False, forbid_unknown_fields=True):
    """The base of the Structs. The scanner adds the fields that they do not declare.

    Attributes:
        core_fields: The first fields, which are the labels and the content.
    """

    core_fields: ClassVar[tuple[str, ...]] = ()


def declare_record[T: Record](record_class: type[T]) -> type[T]:
    """Make each field of `record_class` default to ABSENT in a `DictRecord` too."""
    for name in record_class.__struct_fields__:
        setattr(DictRecord, name, ABSENT)
    return record_class


@declare_record
class Block(Record):
    """An element of a content list."""

    core_fields = ("type", "text")

    type: Label = ABSENT
    text: RawValue = ABSENT
    id: RawValue = ABSENT
    name: RawValue = ABSENT
    input: RawValue = ABSENT
    tool_use_id: RawValue = ABSENT
    content: RawValue = ABSENT
    is_error: RawValue = ABSENT
    cache_control: RawValue = ABSENT
    caller: RawValue = ABSENT
    thinking: RawValue = ABSENT
    signature: RawValue = ABSENT
    source: RawValue = ABSENT
    image_url: RawValue = ABSENT


@declare_record
class Item(Record):
    """An element of a conversation. A dialect adds the other fields that it reads."""

    core_fields: ClassVar[tuple[str, ...]] = ("role", "content")

    role: Label = ABSENT
    content: RawValue = ABSENT


@declare_record
class Body(Record):
    """A request. A dialect adds the other fields that it reads."""

    model: RawValue = ABSENT


_RECORD_TYPES = (Record, DictRecord)


def build_record(record_class: type[Record] | Any, fields: Fields) -> Any:
    """Build a record that is read like `record_class`, and may have any `fields`."""
    return DictRecord(fields, record_class.core_fields)


def to_record(value: Value, record_class: type[Record]) -> Any:
    """Return a record of `value`, which is Raw, a mapping or an SDK's pydantic model.

    Any other value, or one with a label that is no string, is a record with no fields.
    """
    core_fields = record_class.core_fields
    if type(value) is dict:
        fields = value
    elif isinstance(value, _RECORD_TYPES):
        return value
    else:
        fields = _read_fields(value, core_fields)
    for name in core_fields:
        if name in _LABEL_NAMES and not isinstance(fields.get(name), _LABEL_TYPES):
            fields = NO_FIELDS
    return DictRecord(fields, core_fields, value)


def _read_fields(value: Value, core_fields: tuple[str, ...]) -> Fields:
    if type(value) is Raw:
        if get_json_type(value) is not dict:
            return NO_FIELDS
        fields = decode_fields(value)
        try:
            for name in _LABEL_NAMES.intersection(core_fields, fields):
                fields[name] = _decode_label(fields[name])
        except DECODE_ERRORS:
            return NO_FIELDS
        return fields
    if isinstance(value, Mapping):
        return dict(value)
    if hasattr(value, "model_dump"):
        return dict(value.model_dump(by_alias=True, exclude_none=True))
    return NO_FIELDS


def create_list_decoder[T: Record](record_class: type[T]) -> Callable[[Value], list[T]]:
    """Return a function from a list to its records, and from other values to []."""
    decode_structs = json.Decoder(list[record_class]).decode  # type: ignore[valid-type]

    def decode_records(value: Value) -> list[T]:
        if type(value) is list and value and hasattr(value[0], "core_fields"):
            return value  # it holds records already
        if get_json_type(value) is not list:
            return []
        if type(value) is Raw:
            try:
                return decode_structs(value)
            except DECODE_ERRORS:
                pass  # an element has an undeclared field, or is malformed
        return [to_record(element, record_class) for element in decode_list(value)]

    return decode_records


decode_blocks = create_list_decoder(Block)


def get_original(record: Record) -> Value:
    """Return the value that `to_record` read `record` from, or else ABSENT."""
    return getattr(record, "original", ABSENT)


def is_malformed(record: Record) -> bool:
    """Return whether `record` stands for a value that cannot be read as one."""
    return isinstance(record, DictRecord) and record.__dict__ is NO_FIELDS


def get_fields(record: Record | DictRecord) -> Fields:
    """Return a new dict of the fields that `record` has."""
    if isinstance(record, DictRecord):
        pairs: Any = record.__dict__.items()
    else:
        pairs = zip(record.__struct_encode_fields__, astuple(record), strict=True)
    return {name: value for name, value in pairs if value is not ABSENT}


def set_field(body: Record | DictRecord, name: str, value: Value) -> None:
    """Set the field `name` of a copied `body`. A Struct must be able to hold it."""
    if isinstance(body, DictRecord):
        body.__dict__[name] = value
    else:
        index = body.__struct_encode_fields__.index(name)
        setattr(body, body.__struct_fields__[index], value)


def get_other_fields(record: Record | DictRecord) -> Fields:
    """Return a new dict of the fields of `record`, less its `core_fields`."""
    core_fields = record.core_fields
    if type(record) is not DictRecord and not any(astuple(record)[len(core_fields) :]):
        return {}
    fields = get_fields(record)
    for name in core_fields:
        fields.pop(name, None)
    return fields


def has_field(records: Sequence[Any], name: str) -> bool:
    """Return whether any of `records`, all from one scan, has a non-empty `name`."""
    if records and isinstance(records[0], Record):
        json_names = records[0].__struct_encode_fields__
        if name not in json_names:
            return False
        attribute = records[0].__struct_fields__[json_names.index(name)]
        values = [getattr(record, attribute) for record in records]
    else:
        values = [
            record.__dict__[name] for record in records if name in record.__dict__
        ]
    return any(is_non_empty(value) for value in values if value is not ABSENT)


def replace_other_fields[T: Record](record: T, fields: Fields) -> T:
    """Return a record with the `core_fields` of `record`, and `fields`."""
    core_values = {name: getattr(record, name) for name in record.core_fields}
    return build_record(record, core_values | fields)  # type: ignore[no-any-return]


def to_python(value: Value) -> Value:
    """Convert the records in `value` to what they were read from, or else to dicts."""
    if isinstance(value, _RECORD_TYPES):
        original = getattr(value, "original", ABSENT)
        if original is not ABSENT:
            return original
        return {name: to_python(field) for name, field in get_fields(value).items()}
    if type(value) is list and value and isinstance(value[0], (*_RECORD_TYPES, list)):
        return [to_python(element) for element in value]
    return value


def _get_encodable_value(record: DictRecord) -> Value:
    return get_fields(record) if record.original is ABSENT else record.original


encode_json = json.Encoder(enc_hook=_get_encodable_value).encode
