"""Prints the sections of `devrole explain`."""

import json
import shutil
from collections.abc import Iterable, Iterator
from itertools import islice
from typing import Any

import click

from ..apis import Dialect, Json
from ..body.records import decode_blocks
from ..fitting.probes import Rejection, RenderResult
from ..repairs.schemas import iterate_subschemas
from ..repairs.tools import list_tools
from ..report import Move, Report
from .diff import DiffLine, format_diff, split_lines
from .outline import (
    build_outline,
    build_tool_outline,
    describe_malformed_items,
)
from .terminal import escape_control_characters, format_single_line

_MAX_DIFF_LINE_COUNT = 24
_MAX_LIST_LINE_COUNT = 6
_MAX_DROPPED_TEXT_COUNT = 100  # each one costs a search of the whole prompt
_MIN_WIDTH = 60
_MIN_SEARCH_WINDOW = 1024
_DESCRIPTION_BY_SPOT = {
    "leading": "into the system prompt",
    "system": "into one system message at the same position",
    "turn start": "at the start of turn {}",
    "turn end": "at the end of turn {}",
    "result end": "at the end of tool result {}",
    "new turn": "in a new user turn",
    "": "",
}


class ExplanationPrinter:
    """Prints what a rewrite did to one request of `dialect`.

    Args:
        is_full: Print whole lists and prompts instead of short diffs.
    """

    def __init__(self, dialect: Dialect, *, is_full: bool) -> None:
        self._dialect = dialect
        self.is_full = is_full
        self._width = max(shutil.get_terminal_size((100, 0)).columns, _MIN_WIDTH)

    def print_changes(
        self, old_request: Json, new_request: Json, report: Report | None
    ) -> None:
        """Print the items before and after, and `report`, or that nothing changed."""
        old_outline = build_outline(old_request, self._dialect)
        new_outline = build_outline(new_request, self._dialect)
        if self.is_full:
            self._print_section("Before", self._format_outline(old_outline))
            if report:
                self._print_section("After", self._format_outline(new_outline))
        else:
            lines = format_diff(
                old_outline, new_outline, width=self._width, unit="items"
            )
            self._print_section("Conversation", lines, _MAX_DIFF_LINE_COUNT)

        old_tools = build_tool_outline(old_request, self._dialect)
        new_tools = build_tool_outline(new_request, self._dialect)
        if old_tools != new_tools:
            lines = format_diff(old_tools, new_tools, width=self._width, unit="tools")
            self._print_section("Tools", lines, _MAX_DIFF_LINE_COUNT)

        malformed_items = list(describe_malformed_items(old_request, self._dialect))
        if malformed_items:
            self._print_section("Malformed items, left unchanged", malformed_items)
        if report:
            self._print_section("Changes", _describe_report(report))
        else:
            verdict = "Nothing else changes" if malformed_items else "Nothing changes"
            click.echo(f"\n{verdict}: the request is forwarded byte for byte.")

    def print_prompt(self, title: str, prompt: RenderResult, request: Json) -> None:
        """Print the whole `prompt` of `request`, and any text that it lacks."""
        self.print_title(title)
        if isinstance(prompt, str):
            click.echo(escape_control_characters(prompt))
        self.print_prompt_errors("This prompt", prompt, request)

    def print_title(self, title: str) -> None:
        click.secho(f"\n{title}", bold=True)

    def print_prompt_errors(
        self, subject: str, prompt: RenderResult, request: Json
    ) -> None:
        """Print the rejection of `request`, or each text that `prompt` lacks."""
        if isinstance(prompt, Rejection):
            errors = [f"is rejected: {format_single_line(prompt.message, 400)}"]
        else:
            dropped_texts = self._find_dropped_texts(prompt, request)
            errors = [
                f"lacks the {format_single_line(role, 20)} text: "
                + format_single_line(text, self._width // 3)
                for role, text in islice(dropped_texts, _MAX_DROPPED_TEXT_COUNT)
            ]
            if next(dropped_texts, None):
                errors.insert(0, f"lacks over {_MAX_DROPPED_TEXT_COUNT} texts")
        lines = [click.style(f"{subject} {error}", fg="yellow") for error in errors]
        self._print_lines(lines, _MAX_LIST_LINE_COUNT)

    def print_prompt_diff(self, old_prompt: str, new_prompt: str) -> None:
        new_lines = split_lines(new_prompt)
        if old_prompt == new_prompt:
            click.echo(f"The prompt is unchanged, with {len(new_lines):,} lines.")
            return
        lines = format_diff(
            split_lines(old_prompt), new_lines, width=self._width, unit="lines"
        )
        self._print_lines(lines, _MAX_DIFF_LINE_COUNT)

    def _find_dropped_texts(
        self, prompt: str, request: Json
    ) -> Iterator[tuple[str, str]]:
        """Yield each text of `request` that `prompt` lacks, after its label."""
        offset = 0
        for label, text in _list_request_texts(request, self._dialect):
            # A template may trim a text or drop past reasoning.
            text = text.rpartition("</think>")[2].strip()
            end = _find_text_end(prompt, text, offset)
            if end is None:
                yield label, text
            else:
                offset = end

    def _format_outline(self, outline: list[DiffLine]) -> Iterator[str]:
        for line in outline:
            text = format_single_line(line.text, self._width - len(line.label) - 2)
            yield f"  {line.label}{text}".rstrip()

    def _print_section(
        self, title: str, lines: Iterable[str], max_count: int = _MAX_LIST_LINE_COUNT
    ) -> None:
        self.print_title(title)
        self._print_lines(lines, max_count)

    def _print_lines(self, lines: Iterable[str], max_count: int) -> None:
        """Print `lines`: all under --full, and otherwise about `max_count`."""
        all_lines = list(lines)
        hidden_count = len(all_lines) - max_count
        if hidden_count > 1 and not self.is_full:
            summary = f"  ... {hidden_count:,} more lines; --full shows everything"
            all_lines[max_count:] = [click.style(summary, dim=True)]
        for line in all_lines:
            click.echo(line)


def _describe_report(report: Report) -> Iterator[str]:
    if report.repaired:
        yield f"  repaired: {', '.join(report.repaired)}"
    if report.merged:
        yield f"  user turns merged into the previous turn: {report.merged}"
    if report.not_carried:
        yield f"  not carried: {format_single_line(', '.join(report.not_carried), 200)}"
    for move in report.moves:
        yield _describe_move(move)


def _describe_move(move: Move) -> str:
    index = "-" if move.source < 0 else move.source
    target = "(added by a repair)" if move.target is None else move.target
    location = _DESCRIPTION_BY_SPOT[move.spot].format(target)
    return f"{index:>6}  {move.action} {location}".rstrip()


def _find_text_end(prompt: str, text: str, offset: int) -> int | None:
    """Return the end of `text` in `prompt`, where a template may have JSON-encoded it.

    The search widens from `offset`, so texts that are in order take linear time.
    """
    forms = (text, json.dumps(text, ensure_ascii=False)[1:-1])
    radius = len(forms[1]) + _MIN_SEARCH_WINDOW
    while True:
        for form in forms:
            start = prompt.find(form, max(offset - radius, 0), offset + radius)
            if start >= 0:
                return start + len(form)
        if radius >= len(prompt):
            return None
        radius *= 4


def _list_request_texts(request: Json, dialect: Dialect) -> Iterator[tuple[str, str]]:
    """Yield each text that the model must see, after a role or another label."""
    messages, _ = dialect.to_chat(request)
    for message in messages:
        for text in _list_texts(message.get("content")):
            yield str(message.get("role")), text

    body = dialect.scanner.read_fields(request)
    items = [] if dialect.is_batch(body) else dialect.get_items(body) or []
    for part in dialect.parse_items(items, 0, len(items)):
        for block in decode_blocks(part.content):
            attachment = dialect.parse_attachment(block)
            if attachment:
                for text in _list_texts(attachment.content):
                    yield attachment.tag, text

    for tool in list_tools(body):
        for function in dialect.list_functions(tool):
            if not function.get("defer_loading"):
                for text in _list_definition_texts(function, dialect.schema_field):
                    yield "tool definition", text


def _list_definition_texts(function: Json, schema_field: str) -> list[str]:
    """List the names, the descriptions and the allowed values in `function`."""
    values = [function.get("name"), function.get("description")]
    for schema in iterate_subschemas(function.get(schema_field)):
        values += [schema.get("description"), schema.get("const")]
        for keyword in ("properties", "enum"):
            if isinstance(schema.get(keyword), dict | list):
                values += schema[keyword]
    return [value for value in values if isinstance(value, str)]


def _list_texts(content: Any) -> list[str]:
    parts = content if isinstance(content, list) else [content]
    texts = (part.get("text") if isinstance(part, dict) else part for part in parts)
    return [text for text in texts if isinstance(text, str)]
