import bz2
import gzip
import json
import lzma
import os
import pty
import signal
import subprocess
from codecs import BOM_UTF8
from compression import zstd
from functools import partial

import pytest

from ..support.conversations import (
    APIS,
    PATHS,
    build_request,
    encode_json,
    rewrite_json,
)
from ..support.processes import CLI_COMMAND, ROOT, run_cli, wait_until

COMMAND = [*CLI_COMMAND, "rewrite"]
CODECS = {".gz": gzip, ".GZ": gzip, ".zst": zstd, ".bz2": bz2, ".xz": lzma}


def encode_lines(*values):
    return b"".join(encode_json(value) + b"\n" for value in values)


def decode_lines(data):
    return [json.loads(line) for line in data.splitlines()]


INPUT = encode_lines(build_request("DU"))
EXPECTED_ROWS = [rewrite_json(build_request("DU"))]


@pytest.fixture
def input_path(tmp_path):
    path = tmp_path / "input.jsonl"
    path.write_bytes(INPUT)
    return path


def test_lines_of_every_kind_keep_their_order():
    lines = []
    expected = []
    for api in APIS:
        body = build_request("UCTSUI", api)
        new_body = rewrite_json(body, api)
        envelope = {"custom_id": api, "url": PATHS[api]}
        lines += [envelope | {"body": body}, body]
        expected += [envelope | {"body": new_body}, new_body]
    body = build_request("UDU", "messages")
    unchanged_lines = [{"url": "/v1/embeddings", "body": body}, build_request("SU")]
    lines += [{"custom_id": "a", "params": body}, *unchanged_lines]
    expected += [{"custom_id": "a", "params": rewrite_json(body, "messages")}]
    process = run_cli("rewrite", stdin=encode_lines(*lines))
    assert decode_lines(process.stdout) == expected + unchanged_lines
    assert process.returncode == 0
    assert process.stderr == "11 lines: 9 rewritten, 2 unchanged, 0 bad\n"


def test_api_flag_overrides_detection():
    process = run_cli("rewrite", "--api", "messages", stdin=INPUT)
    assert json.loads(process.stdout)["system"] == "<D0>"


def test_bom_crlf_and_blank_lines_do_not_change_output():
    clean_input = encode_lines(build_request("DU", user="\ud83d"), build_request("U"))
    windows_input = BOM_UTF8 + clean_input.replace(b"\n", b"\r\n \r\n\n").rstrip()
    expected = run_cli("rewrite", "--policy", "inline", stdin=clean_input)
    actual = run_cli("rewrite", stdin=windows_input)
    assert (actual.stdout, actual.stderr) == (expected.stdout, expected.stderr)
    assert "developer" not in actual.stdout


@pytest.mark.parametrize(
    "bad_line",
    [
        b"{",
        b"[]",
        b'{"prompt": "a"}',
        b'{"messages": 7}',
        b'{"messages": [{"speaker": "a"}]}',
        b'{"params": 7}',
        b'{"url": "/v1/chat/completions", "body": {}}',
        b'{"\xff": 1}',
        BOM_UTF8 + b" \t{ \r",
        b" " * 999 + b"{}" * 999 + b" \r",
    ],
    ids=lambda line: repr(line[:20]),
)
def test_bad_line_is_reported_and_copied_byte_for_byte(tmp_path, bad_line):
    good_line = encode_lines(build_request("U"))
    remainder = bad_line + b"\n" + good_line + bad_line
    output_path = tmp_path / "output"
    flags = ["--max-body-size", "1000", "-o", output_path]
    process = run_cli("rewrite", *flags, stdin=good_line + b"\n" + remainder)
    assert (process.returncode, output_path.read_bytes()) == (1, good_line + remainder)
    first_error, second_error, summary = process.stderr.splitlines()
    assert (first_error[:8], second_error[:8]) == ("line 3: ", "line 5: ")
    assert summary == "4 lines: 0 rewritten, 2 unchanged, 2 bad"


@pytest.mark.parametrize("name", ["conversations", "messages", "chosen"])
def test_sharegpt_rows_get_one_message(name):
    turns = [{"from": "human", "value": "Hi"}, {"from": "gpt", "value": "Hello"}]
    data = encode_lines(*[{name: turns}] * 3)
    process = run_cli("rewrite", "--alternate", stdin=data)
    assert (process.returncode, process.stdout.encode()) == (1, data)
    error, summary = process.stderr.splitlines()
    assert "ShareGPT" in error
    assert summary.endswith("3 bad")


@pytest.mark.parametrize(
    ("data", "description"),
    [
        (INPUT.decode().encode("utf-16"), "UTF-16"),
        (encode_json(EXPECTED_ROWS), "JSON array"),
        (BOM_UTF8 + json.dumps(EXPECTED_ROWS, indent=2).encode(), "JSON array"),
        (json.dumps(EXPECTED_ROWS[0], indent=2).encode(), "indented JSON"),
        (gzip.compress(INPUT, mtime=0), "gzip"),
        (zstd.compress(INPUT), "zstd"),
        (b"PAR1\0\n\0", "Parquet"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_other_file_format_gets_one_message(input_path, data, description):
    input_path.write_bytes(data)
    process = run_cli("rewrite", input_path, "-o", input_path)
    assert (process.returncode, input_path.read_bytes()) == (2, data)
    [error] = process.stderr.splitlines()
    assert description in error.partition("it is")[2]


@pytest.mark.parametrize("suffix", CODECS)
def test_compressed_file_is_rewritten_in_place(tmp_path, suffix):
    path = tmp_path / f"data.jsonl{suffix}"
    path.write_bytes(CODECS[suffix].compress(INPUT) * 2)
    assert run_cli("rewrite", path, "-o", path).returncode == 0
    assert (
        decode_lines(CODECS[suffix].decompress(path.read_bytes())) == EXPECTED_ROWS * 2
    )


def test_input_and_output_are_compressed_independently(input_path, tmp_path):
    run_cli("rewrite", input_path, "-o", tmp_path / "a.gz")
    assert (
        decode_lines(gzip.decompress((tmp_path / "a.gz").read_bytes())) == EXPECTED_ROWS
    )
    assert decode_lines(run_cli("rewrite", tmp_path / "a.gz").stdout) == EXPECTED_ROWS


@pytest.mark.parametrize("suffix", CODECS)
@pytest.mark.parametrize("is_truncated", [True, False], ids=["truncated", "plain"])
def test_corrupt_compressed_file_is_not_replaced(tmp_path, suffix, is_truncated):
    path = tmp_path / f"data{suffix}"
    data = CODECS[suffix].compress(INPUT * 9)[:-5] if is_truncated else INPUT
    path.write_bytes(data)
    process = run_cli("rewrite", path, "-o", path)
    assert (process.returncode, path.read_bytes()) == (2, data)
    assert "cannot read" in process.stderr
    assert list(tmp_path.iterdir()) == [path]


def test_rewrite_in_place_keeps_mode_and_symlink(input_path, tmp_path):
    input_path.chmod(0o600)
    link_path = tmp_path / "link"
    link_path.symlink_to(input_path)
    assert run_cli("rewrite", link_path, "-o", link_path).returncode == 0
    assert decode_lines(input_path.read_bytes()) == EXPECTED_ROWS
    assert input_path.stat().st_mode & 0o777 == 0o600


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can change a file's owner")
def test_rewrite_in_place_keeps_owner(input_path):
    os.chown(input_path, 1234, 5678)
    assert run_cli("rewrite", input_path, "-o", input_path).returncode == 0
    assert (input_path.stat().st_uid, input_path.stat().st_gid) == (1234, 5678)


def test_unwritable_output_is_reported(input_path, tmp_path):
    for output_path in (tmp_path / "missing/output", tmp_path):
        process = run_cli("rewrite", input_path, "-o", output_path)
        assert process.returncode == 2
        assert f"cannot write {output_path}" in process.stderr


def test_dev_stdout_appends_to_redirected_file(input_path, tmp_path):
    output_path = tmp_path / "all.jsonl"
    output_path.write_bytes(b"1\n")
    with output_path.open("ab") as output:
        command = [*COMMAND, input_path, "-o", "/dev/stdout"]
        subprocess.run(command, cwd=ROOT, stdout=output, check=True)
    assert decode_lines(output_path.read_bytes()) == [1, *EXPECTED_ROWS]


def test_link_to_descriptor_writes_at_its_offset(input_path, tmp_path):
    output_path = tmp_path / "all.jsonl"
    with output_path.open("wb", buffering=0) as output:
        (tmp_path / "link").symlink_to(f"/dev/fd/{output.fileno()}")
        output.write(b"1\n")
        run_cli("rewrite", input_path, "-o", tmp_path / "link")
        output.write(b"2\n")
    assert decode_lines(output_path.read_bytes()) == [1, *EXPECTED_ROWS, 2]


def test_named_pipe_is_written_to(input_path, tmp_path):
    pipe_path = tmp_path / "pipe"
    os.mkfifo(pipe_path)
    with open(os.open(pipe_path, os.O_RDONLY | os.O_NONBLOCK), "rb") as pipe:
        run_cli("rewrite", input_path, "-o", pipe_path)
        assert decode_lines(pipe.read()) == EXPECTED_ROWS


def test_appending_to_input_is_rejected(input_path):
    with input_path.open("ab") as output:
        process = run_cli("rewrite", input_path, "-o", f"/dev/fd/{output.fileno()}")
    assert (process.returncode, input_path.read_bytes()) == (2, INPUT)


def start_streaming_rewrite(output_path, signal_number, disposition):
    """Start the command with `disposition` for a signal, and wait for its output."""
    process = subprocess.Popen(
        [*COMMAND, "-o", output_path],
        cwd=ROOT,
        stdin=subprocess.PIPE,
        # A shell's background job would pass on an ignored SIGINT.
        preexec_fn=partial(signal.signal, signal_number, disposition),
    )
    process.stdin.write(INPUT * 2000)
    process.stdin.flush()
    wait_until(
        lambda: sum(path.stat().st_size for path in output_path.parent.iterdir())
    )
    return process


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP])
def test_signal_removes_temporary_file(tmp_path, number):
    with start_streaming_rewrite(tmp_path / "out", number, signal.SIG_DFL) as process:
        process.send_signal(number)
        assert process.wait(60) == 2
    assert list(tmp_path.iterdir()) == []


def test_sighup_is_ignored_under_nohup(tmp_path):
    output_path = tmp_path / "out"
    with start_streaming_rewrite(output_path, signal.SIGHUP, signal.SIG_IGN) as process:
        process.send_signal(signal.SIGHUP)
    assert decode_lines(output_path.read_bytes()) == EXPECTED_ROWS * 2000


def test_progress_is_printed_to_terminal(input_path, tmp_path):
    input_path.write_bytes(INPUT * 4)
    controller, terminal = pty.openpty()
    command = [*COMMAND, input_path, "-o", tmp_path / "out"]
    subprocess.run(command, cwd=ROOT, stderr=terminal, check=True)
    assert b"line 1 (50%)" in os.read(controller, 1000)
    os.close(controller)
    os.close(terminal)


def test_file_in_another_format_is_unchanged_in_place(tmp_path):
    path = tmp_path / "input.csv"
    data = b'a,b\r\n"first\n\n \nsecond",2\r\n\n'
    path.write_bytes(data)
    assert run_cli("rewrite", path, "-o", path).returncode == 1
    assert path.read_bytes() == data


def test_output_under_unknown_home_directory_is_reported(input_path):
    process = run_cli("rewrite", input_path, "-o", "~no-such-user/output.jsonl")
    assert process.returncode == 2
    assert "cannot write ~no-such-user/output.jsonl" in process.stderr


@pytest.fixture(params=["flag", "variable", "config file"])
def dry_run_flags(request, monkeypatch, tmp_path_factory):
    """Enable a dry run from one source, and return the flags that it needs."""
    if request.param == "flag":
        return ["--dry-run"]
    if request.param == "variable":
        monkeypatch.setenv("DEVROLE_DRY_RUN", "1")
        return []
    config_path = tmp_path_factory.mktemp("config") / "devrole.toml"
    config_path.write_text("dry_run = true")
    return ["--config", config_path]


@pytest.mark.parametrize("output_name", ["input.jsonl", "old.jsonl", "new.jsonl.gz"])
def test_dry_run_writes_no_file(input_path, tmp_path, dry_run_flags, output_name):
    (tmp_path / "old.jsonl").write_bytes(b"old")

    def read_directory():
        return {
            path: (path.stat().st_ino, path.read_bytes()) for path in tmp_path.iterdir()
        }

    expected_files = read_directory()
    output_path = tmp_path / output_name
    process = run_cli("rewrite", input_path, "-o", output_path, *dry_run_flags)
    assert read_directory() == expected_files
    assert (process.returncode, process.stdout) == (0, "")
    assert process.stderr.splitlines() == [
        "1 lines: 1 rewritten, 0 unchanged, 0 bad",
        f"Dry run: {output_path} was not written",
    ]


def test_dry_run_copies_input_to_standard_output(dry_run_flags):
    data = BOM_UTF8 + INPUT + b" \r\n{\n" + b"x" * 3000 + b"\n" + INPUT.rstrip()
    process = run_cli("rewrite", "--max-body-size=1000", *dry_run_flags, stdin=data)
    assert (process.returncode, process.stdout.encode()) == (1, data)
    assert process.stderr.splitlines()[-2:] == [
        "4 lines: 2 rewritten, 0 unchanged, 2 bad",
        "Dry run: the output is the unchanged input",
    ]
