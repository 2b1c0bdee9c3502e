"""Escapes untrusted text before it is written to a terminal."""

import re

import click

# Control characters but tab and newline, line separators, bidirectional overrides
# and lone surrogates.
_UNSAFE_CHARACTER = re.compile(
    "[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]"
)


def escape_control_characters(text: str) -> str:
    """Replace the unsafe characters of `text` with escapes that are valid in JSON."""
    return _UNSAFE_CHARACTER.sub(lambda match: f"\\u{ord(match[0]):04x}", text)


def format_single_line(text: str, width: int) -> str:
    """Collapse the whitespace of `text`, escape it and truncate it to `width`."""
    line = escape_control_characters(" ".join(text.split()))
    return line if len(line) <= width else line[: width - 3] + "..."


class CommandError(click.ClickException):
    """A failure that ends the command with `message` and exit status 2."""

    exit_code = 2

    def __init__(self, message: str) -> None:
        super().__init__(escape_control_characters(message))
