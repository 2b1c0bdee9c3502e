"""Formats the coloured line diffs of `devrole explain`."""

from collections.abc import Iterator, Sequence
from difflib import SequenceMatcher
from itertools import groupby, takewhile
from operator import attrgetter, eq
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


class _Opcode(NamedTuple):
    is_equal: bool
    old_start: int
    old_end: int
    new_start: int
    new_end: int


def split_lines(text: str) -> list[DiffLine]:
    return [DiffLine(line, line) for line in text.split("\n")] if text else []


def format_diff(
    old_lines: Sequence[DiffLine],
    new_lines: Sequence[DiffLine],
    *,
    width: int,
    unit: str,
) -> Iterator[str]:
    """Yield a diff in which long runs of lines are collapsed.

    Args:
        width: The maximum length of an output line.
        unit: The plural noun for collapsed lines, such as "items".
    """
    old_keys = [line.key for line in old_lines]
    new_keys = [line.key for line in new_lines]
    opcodes = _iter_opcodes(old_keys, new_keys)
    for is_equal, group in groupby(opcodes, attrgetter("is_equal")):
        run = list(group)
        old_run = list(old_lines[run[0].old_start : run[-1].old_end])
        new_run = list(new_lines[run[0].new_start : run[-1].new_end])
        if is_equal:
            yield from _format_run(" ", old_run, width, unit)
            continue
        if old_run and new_run and not old_run[0].label:
            old_run[0], new_run[0] = _strip_common_prefix(old_run[0], new_run[0], width)
        yield from _format_run("-", old_run, width, unit)
        yield from _format_run("+", new_run, width, unit)


def _iter_opcodes(old_keys: list[str], new_keys: list[str]) -> Iterator[_Opcode]:
    """Match the keys one window at a time, because SequenceMatcher is quadratic."""
    old_offset = new_offset = 0
    while old_offset < len(old_keys) or new_offset < len(new_keys):
        matcher = SequenceMatcher(
            None,
            old_keys[old_offset : old_offset + _WINDOW_LINE_COUNT],
            new_keys[new_offset : new_offset + _WINDOW_LINE_COUNT],
        )
        opcodes = matcher.get_opcodes()
        if len(opcodes) > 1 and opcodes[-1][0] != "equal":
            opcodes.pop()  # Its lines may have a match in the next window.
        for tag, old_start, old_end, new_start, new_end in opcodes:
            yield _Opcode(
                tag == "equal",
                old_offset + old_start,
                old_offset + old_end,
                new_offset + new_start,
                new_offset + new_end,
            )
        old_offset += old_end
        new_offset += new_end


def _truncate_middle(text: str, width: int) -> str:
    """Escape `text` and cut its middle, since a note or a token may end it."""
    text = escape_control_characters(text.expandtabs(4))
    if len(text) <= width:
        return text
    tail_length = width // 3
    return f"{text[: width - tail_length - 3]}...{text[-tail_length:]}"


def _format_run(
    sign: str, lines: list[DiffLine], width: int, unit: str
) -> Iterator[str]:
    def format_line(line: DiffLine) -> str:
        text = _truncate_middle(line.text, width - len(line.label) - 2)
        output = f"{sign} {line.label}{text}".rstrip()
        return click.style(output, fg=_COLOR_BY_SIGN[sign])

    hidden_count = len(lines) - 2 * _CONTEXT_LINE_COUNT
    if hidden_count < 2:
        yield from map(format_line, lines)
        return
    yield from map(format_line, lines[:_CONTEXT_LINE_COUNT])
    summary = f"{sign} ... {hidden_count:,} {_ADJECTIVE_BY_SIGN[sign]} {unit}"
    yield click.style(summary, dim=True)
    yield from map(format_line, lines[-_CONTEXT_LINE_COUNT:])


def _strip_common_prefix(
    old_line: DiffLine, new_line: DiffLine, width: int
) -> tuple[DiffLine, DiffLine]:
    """Cut the start of two long lines, so that their first difference is visible."""
    are_equal = map(eq, old_line.text, new_line.text, strict=False)
    prefix_length = sum(takewhile(bool, are_equal))
    start = prefix_length - width // 4
    if start < width // 4:
        return old_line, new_line
    return (
        old_line._replace(text=f"...{old_line.text[start:]}"),
        new_line._replace(text=f"...{new_line.text[start:]}"),
    )
