"""`devrole rewrite`."""

import os
import signal
import stat
import sys
from codecs import BOM_UTF8
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from io import UnsupportedOperation
from pathlib import Path
from time import monotonic
from typing import IO, Any

import click

from ..apis import DIALECTS
from ..datasets.errors import FileFormatError, InvalidRowError, ShareGPTError
from ..datasets.files import (
    DECOMPRESSION_ERRORS,
    apply_compression,
    open_output,
    read_lines,
)
from ..datasets.lines import LineRewriter
from .flags import add_option_flags, load_settings_from_flags
from .terminal import CommandError, escape_control_characters, format_single_line

_CLEAR_LINE = "\r\x1b[K"
_PROGRESS_INTERVAL_SECONDS = 0.1
_TERMINATION_SIGNALS = ("SIGINT", "SIGTERM", "SIGHUP", "SIGQUIT")


@add_option_flags
@click.command(short_help="Rewrite a JSONL file: a batch or a training set.")
@click.argument("file", type=click.File("rb"), default="-")
@click.option(
    "--output",
    "-o",
    metavar="FILE",
    default="-",
    show_default="standard output",
    help="The output file, which may be the input.",
)
@click.option(
    "--api",
    type=click.Choice(list(DIALECTS)),
    show_default="detected from the fields",
    help="The API of lines that have no URL.",
)
def rewrite(file: IO[bytes], output: str, api: str | None, **flags: Any) -> None:
    """Rewrite each line of FILE, or of standard input.

    A line is an OpenAI or Anthropic batch request, a request body such as
    {"messages": [...]}, or a row of a fine-tuning or preference dataset. The default
    placement for a training row is inline. Files that end in .gz, .zst, .bz2 or .xz
    are compressed.

    A dry run only counts the lines. It does not write the --output file, and copies
    the input to standard output if there is none.

    Exit status: 0 on success, 1 if bad lines were passed on, 2 on failure.
    """
    settings = load_settings_from_flags(flags)
    line_rewriter = LineRewriter(
        settings, DIALECTS[api] if api else None, log=_print_status
    )
    sink_path = os.devnull if settings.dry_run and output != "-" else output
    try:
        with (
            _handle_termination_signals(),
            _open_sink(sink_path, file) as sink,
            open(os.devnull, "wb") as null_sink,
        ):
            chunks = _read_chunks(file, settings.max_body_size)
            if sys.stderr.isatty() and not sink.isatty():
                chunks = _print_progress(chunks, file)
            if settings.dry_run:
                # With no output, `rewrite FILE > NEW && mv NEW FILE` would empty FILE.
                chunks = _copy_chunks(chunks, sink)
                sink = null_sink
            counts = _rewrite_lines(chunks, sink, line_rewriter, settings.max_body_size)
    except BrokenPipeError:
        raise
    except OSError as error:
        name = "the output" if output == "-" else output
        raise CommandError(f"cannot write {name}: {error.strerror}") from None
    summary = ", ".join(
        f"{counts[name]:,} {name}" for name in ("rewritten", "unchanged", "bad")
    )
    _print_status(f"{counts.total():,} lines: {summary}")
    if settings.dry_run and output == "-":
        _print_status("Dry run: the output is the unchanged input")
    elif settings.dry_run:
        _print_status(f"Dry run: {escape_control_characters(output)} was not written")
    sys.exit(1 if counts["bad"] else 0)


def _rewrite_lines(
    chunks: Iterator[bytes],
    sink: IO[bytes],
    line_rewriter: LineRewriter,
    max_line_bytes: int,
) -> Counter[str]:
    """Write each line of `chunks` to `sink`, and count the lines by outcome."""
    counts: Counter[str] = Counter()
    has_reported_sharegpt = False
    for line_number, chunk in enumerate(chunks, 1):
        # Concatenated files have a BOM each.
        line = chunk.removeprefix(BOM_UTF8).strip()
        try:
            if len(chunk) > max_line_bytes and not chunk.endswith(b"\n"):
                raise InvalidRowError(
                    f"over the limit of {max_line_bytes} bytes (--max-body-size)"
                )
            if line:
                new_line = line_rewriter.rewrite_line(line)
                counts["rewritten" if new_line else "unchanged"] += 1
                sink.writelines((new_line or line, b"\n"))
            elif counts["bad"] and counts["bad"] == counts.total():
                sink.write(chunk)  # The file may not be JSONL, so whitespace is data.
        except InvalidRowError as error:
            counts["bad"] += 1
            is_sharegpt = isinstance(error, ShareGPTError)
            if not (is_sharegpt and has_reported_sharegpt):
                reason = format_single_line(str(error), 300)
                subject = "every such line is" if is_sharegpt else "the line is"
                _print_status(f"line {line_number}: {reason}; {subject} passed on")
            has_reported_sharegpt |= is_sharegpt
            sink.write(chunk)
            while chunk and not chunk.endswith(b"\n"):  # A long line comes in parts.
                chunk = next(chunks, b"")
                sink.write(chunk)
    return counts


def _read_chunks(file: IO[bytes], max_line_bytes: int) -> Iterator[bytes]:
    """Yield the lines of `file`; a line over `max_line_bytes` comes in parts."""
    file_name = str(getattr(file, "name", ""))
    try:
        with apply_compression(file, file_name, "rb") as source:
            yield from read_lines(source, max_line_bytes)
    except (OSError, FileFormatError, *DECOMPRESSION_ERRORS) as error:
        raise CommandError(f"cannot read {file_name or 'the input'}: {error}") from None


def _copy_chunks(chunks: Iterator[bytes], sink: IO[bytes]) -> Iterator[bytes]:
    """Yield `chunks`, and write each one to `sink`."""
    for chunk in chunks:
        sink.write(chunk)
        yield chunk


@contextmanager
def _open_sink(output: str, source: IO[bytes]) -> Iterator[IO[bytes]]:
    """Open the path `output`, or standard output for `-`, for the lines of `source`."""
    if output == "-":
        _reject_same_file(source, sys.stdout.buffer)
        yield sys.stdout.buffer
        sys.stdout.buffer.flush()
        return
    with open_output(Path(os.path.expanduser(output))) as sink:
        _reject_same_file(source, sink)
        with apply_compression(sink, output, "wb") as compressed_sink:
            yield compressed_sink


def _reject_same_file(source: IO[bytes], sink: IO[bytes]) -> None:
    """Reject `FILE >> FILE`, which would read its own output without end."""
    with suppress(UnsupportedOperation):
        status = os.fstat(sink.fileno())
        is_same_file = os.path.samestat(status, os.fstat(source.fileno()))
        if is_same_file and stat.S_ISREG(status.st_mode):
            raise CommandError("the output is the input; use -o FILE to replace it")


@contextmanager
def _handle_termination_signals() -> Iterator[None]:
    """Turn termination signals into SystemExit, so that cleanup code runs."""
    with ExitStack() as stack:
        for number in signal.Signals:
            # An ignored signal, as under nohup, stays ignored.
            is_ignored = signal.getsignal(number) == signal.SIG_IGN
            if number.name in _TERMINATION_SIGNALS and not is_ignored:
                previous_handler = signal.signal(number, lambda *_: sys.exit(2))
                stack.callback(signal.signal, number, previous_handler)
        yield


def _print_progress(chunks: Iterator[bytes], file: IO[bytes]) -> Iterator[bytes]:
    """Yield `chunks`, and print the line number and the share of `file` read."""
    file_bytes = os.fstat(file.fileno()).st_size if file.seekable() else 0
    next_print_time = 0.0
    line_number = 1
    try:
        for chunk in chunks:
            if monotonic() >= next_print_time:
                next_print_time = monotonic() + _PROGRESS_INTERVAL_SECONDS
                share = f" ({file.tell() / file_bytes:.0%})" if file_bytes else ""
                _print_status(f"line {line_number:,}{share}", is_transient=True)
            if chunk.endswith(b"\n"):
                line_number += 1
            yield chunk
    finally:
        _print_status("", is_transient=True)


def _print_status(text: str, *, is_transient: bool = False) -> None:
    prefix = _CLEAR_LINE if sys.stderr.isatty() else ""
    click.echo(prefix + text, err=True, nl=not is_transient)
