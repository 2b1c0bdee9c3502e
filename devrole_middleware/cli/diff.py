"""Formats the coloured line diffs of `devrole explain`."""

from collections.abc import Sequence
from difflib import SequenceMatcher
from typing import NamedTuple

import click

from .terminal import escape_control_characters

_CONTEXT_LINE_COUNT = 2
_WINDOW_LINE_COUNT = 2_000
_COLOR_BY_SIGN = {"-": "red", "+": "green", " ": None}
_ADJECTIVE_BY_SIGN = {"-": "more removed", "+": "more added", " ": "unchanged"}


class DiffLine(NamedTuple):
    """A line that is compared by `key`, and printed as `label` and then `text`."""

    key: str
    text: str
    label: str = ""


class _Run(NamedTuple):
    """Adjacent lines that are all unchanged, or all changed."""

    is_equal: bool
    old_lines: list[DiffLine]
    new_lines: list[DiffLine]


def split_lines(text: str) -> list[DiffLine]:
    if not text:
        return []
    return [DiffLine(line, line) for line in text.split("\n")]


def format_diff(
    old_lines: Sequence[DiffLine],
    new_lines: Sequence[DiffLine],
    *,
    width: int,
    unit: str,
) -> list[str]:
    """Return a diff in which long runs of lines are collapsed.

    Args:
        width: The maximum length of an output line.
        unit: The plural noun for collapsed lines, such as "items".
    """
    output = []
    for is_equal, old_run, new_run in _match_lines(old_lines, new_lines):
        if is_equal:
            output += _format_run(" ", old_run, width, unit)
            continue
        if old_run and new_run and not old_run[0].label:
            old_run[0], new_run[0] = _strip_common_prefix(old_run[0], new_run[0], width)
        output += _format_run("-", old_run, width, unit)
        output += _format_run("+", new_run, width, unit)
    return output


def _match_lines(
    old_lines: Sequence[DiffLine], new_lines: Sequence[DiffLine]
) -> list[_Run]:
    """Match the lines one window at a time, because SequenceMatcher is quadratic."""
    runs: list[_Run] = []
    old_offset = new_offset = 0
    while old_offset < len(old_lines) or new_offset < len(new_lines):
        old_window = old_lines[old_offset : old_offset + _WINDOW_LINE_COUNT]
        new_window = new_lines[new_offset : new_offset + _WINDOW_LINE_COUNT]
        old_keys = [line.key for line in old_window]
        new_keys = [line.key for line in new_window]
        opcodes = SequenceMatcher(None, old_keys, new_keys).get_opcodes()
        if len(opcodes) > 1 and opcodes[-1][0] != "equal":
            opcodes.pop()  # Its lines may have a match in the next window.
        for tag, old_start, old_end, new_start, new_end in opcodes:
            is_equal = tag == "equal"
            if not runs or runs[-1].is_equal != is_equal:
                runs.append(_Run(is_equal, [], []))
            runs[-1].old_lines.extend(old_window[old_start:old_end])
            runs[-1].new_lines.extend(new_window[new_start:new_end])
        old_offset += old_end
        new_offset += new_end
    return runs


def _truncate_middle(text: str, width: int) -> str:
    """Escape `text` and cut its middle, since a note or a token may end it."""
    text = escape_control_characters(text.expandtabs(4))
    if len(text) <= width:
        return text
    tail_length = width // 3
    return f"{text[: width - tail_length - 3]}...{text[-tail_length:]}"


def _format_run(sign: str, lines: list[DiffLine], width: int, unit: str) -> list[str]:
    """Format `lines` after `sign`, with a count in place of a long run's middle."""
    hidden_count = len(lines) - 2 * _CONTEXT_LINE_COUNT
    if hidden_count < 2:
        return _format_lines(sign, lines, width)
    summary = f"{sign} ... {hidden_count:,} {_ADJECTIVE_BY_SIGN[sign]} {unit}"
    return [
        *_format_lines(sign, lines[:_CONTEXT_LINE_COUNT], width),
        click.style(summary, dim=True),
        *_format_lines(sign, lines[-_CONTEXT_LINE_COUNT:], width),
    ]


def _format_lines(sign: str, lines: list[DiffLine], width: int) -> list[str]:
    output = []
    for line in lines:
        text = _truncate_middle(line.text, width - len(line.label) - 2)
        signed_text = f"{sign} {line.label}{text}".rstrip()
        output.append(click.style(signed_text, fg=_COLOR_BY_SIGN[sign]))
    return output


def _strip_common_prefix(
    old_line: DiffLine, new_line: DiffLine, width: int
) -> tuple[DiffLine, DiffLine]:
    """Cut the start of two long lines, so that their first difference is visible."""
    prefix_length = 0
    for old_character, new_character in zip(old_line.text, new_line.text, strict=False):
        if old_character != new_character:
            break
        prefix_length += 1
    start = prefix_length - width // 4
    if start < width // 4:
        return old_line, new_line
    return (
        old_line._replace(text=f"...{old_line.text[start:]}"),
        new_line._replace(text=f"...{new_line.text[start:]}"),
    )
