"""Reads the chat templates in a GGUF file's header, and skips the other values.

The `gguf` package builds an array for each token of the vocabulary, which takes many
seconds.
"""

import mmap
import struct
from pathlib import Path

from ...errors import ConfigError

_TEMPLATE_KEY = b"tokenizer.chat_template"
_HEADER_SIZE = 24
_STRING_TYPE = 8
_ARRAY_TYPE = 9
_SIZE_BY_TYPE = {0: 1, 1: 1, 2: 2, 3: 2, 4: 4, 5: 4, 6: 4, 7: 1, 10: 8, 11: 8, 12: 8}
_PARSE_ERRORS = (
    struct.error,
    KeyError,
    UnicodeDecodeError,
    OverflowError,
    RecursionError,
)


def is_gguf(path: Path) -> bool:
    """Check the magic number of `path`, because Ollama's files have no extension."""
    with path.open("rb") as file:
        return file.read(4) == b"GGUF"


def read_chat_templates(path: Path) -> dict[str, str]:
    """Return the templates in `path` by name. The unnamed one is `default`."""
    with (
        path.open("rb") as file,
        mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data,
    ):
        try:
            version, _, entry_count = struct.unpack_from("<IQQ", data, 4)
            if version not in (2, 3):
                raise ConfigError(f"{path} is not little-endian GGUF of version 2 or 3")
            return _parse_templates(data, entry_count)
        except _PARSE_ERRORS as error:
            raise ConfigError(f"{path} is a corrupt or truncated GGUF file") from error


def _parse_templates(data: mmap.mmap, entry_count: int) -> dict[str, str]:
    templates = {}
    offset = _HEADER_SIZE
    for _ in range(entry_count):
        key_end = _skip_value(data, offset, _STRING_TYPE)
        key = data[offset + 8 : key_end]
        (value_type,) = struct.unpack_from("<I", data, key_end)
        offset = _skip_value(data, key_end + 4, value_type)
        if value_type == _STRING_TYPE and key.startswith(_TEMPLATE_KEY):
            name = key[len(_TEMPLATE_KEY) + 1 :].decode() or "default"
            templates[name] = data[key_end + 12 : offset].decode()
    return templates


def _skip_value(data: mmap.mmap, offset: int, value_type: int) -> int:
    """Return the offset that follows the value of `value_type` at `offset`."""
    if value_type == _STRING_TYPE:
        offset += 8 + struct.unpack_from("<Q", data, offset)[0]
    elif value_type == _ARRAY_TYPE:
        element_type, element_count = struct.unpack_from("<IQ", data, offset)
        offset += 12
        if element_type in _SIZE_BY_TYPE:
            offset += element_count * _SIZE_BY_TYPE[element_type]
        else:
            for _ in range(element_count):
                offset = _skip_value(data, offset, element_type)
    else:
        offset += _SIZE_BY_TYPE[value_type]
    if offset > len(data):
        raise struct.error
    return offset
