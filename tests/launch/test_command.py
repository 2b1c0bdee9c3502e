"""`devrole launch` with a script in place of the agent."""

import fcntl
import json
import os
import pty
import re
import signal
import socket
import subprocess
import sys
import termios
from contextlib import contextmanager, suppress
from importlib import import_module

import psutil
import pytest

from ..support.agents import AGENT_NAMES
from ..support.conversations import build_request
from ..support.processes import CLI_COMMAND, find_free_port, run_cli, wait_until

# Sends one request with the proxy's key and one without, and prints what it saw.
HTTP_AGENT = """
import http.client, json, os, sys

port = int(os.environ["ANTHROPIC_BASE_URL"].rpartition(":")[2])
messages = [("user", "A"), ("assistant", "B"), ("developer", "Late."), ("user", "C")]
body = {"model": "local", "messages": [{"role": r, "content": c} for r, c in messages]}
statuses = []
for key in (os.environ["ANTHROPIC_AUTH_TOKEN"], "wrong"):
    connection = http.client.HTTPConnection("127.0.0.1", port)
    headers = {"authorization": f"Bearer {key}", "x-api-key": "user-secret"}
    connection.request("POST", "/v1/chat/completions", json.dumps(body), headers)
    statuses.append(connection.getresponse().status)
settings_mode = os.stat(sys.argv[2]).st_mode & 0o777
print(json.dumps([port, statuses, settings_mode, sys.stdin.read(), sys.argv[3:]]))
sys.exit(7)
"""
# Posts each of its arguments as a chat request.
POSTING_AGENT = """
import http.client, json, os, sys

config = json.loads(os.environ["OPENCODE_CONFIG_CONTENT"])
address = config["provider"]["devrole"]["options"]["baseURL"].split("/")[2]
headers = {"authorization": f"Bearer {os.environ['DEVROLE_PROXY_KEY']}"}
for body in sys.argv[1:]:
    connection = http.client.HTTPConnection(address)
    connection.request("POST", "/v1/chat/completions", body, headers)
    connection.getresponse().read()
"""
# Appends the name of each signal to a file, and exits on SIGUSR1.
SIGNAL_AGENT = """
import os, signal, sys

signals = {signal.SIGINT, signal.SIGHUP, signal.SIGTERM, signal.SIGUSR1}
signal.pthread_sigmask(signal.SIG_BLOCK, signals)
with open(sys.argv[1], "w", buffering=1) as events:
    print("ready", file=events)
    while (received := signal.sigwait(signals)) != signal.SIGUSR1:
        print(signal.Signals(received).name, file=events)
sys.exit(3)
"""


@pytest.fixture
def install_agent(tmp_path, monkeypatch):
    """Return a function that puts a Python script on an otherwise empty PATH."""
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setenv("TMPDIR", str(tmp_path))

    def write_script(name, source):
        (tmp_path / name).write_text(f"#!{sys.executable} -IS\n{source}")
        (tmp_path / name).chmod(0o755)

    return write_script


def build_command(upstream, agent_name, *arguments):
    return [*CLI_COMMAND, "launch", agent_name, "--upstream", upstream.url, *arguments]


@contextmanager
def run_signal_agent(upstream, events_path, **options):
    """Yield the launcher's process, in a new session, once its agent is ready."""
    events_path.touch()
    command = build_command(upstream, "opencode", "--", events_path)
    with psutil.Popen(command, start_new_session=True, **options) as process:
        try:
            wait_until(events_path.read_text)
            yield process
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)


def test_agent_runs_through_private_proxy(upstream, install_agent):
    install_agent("claude", HTTP_AGENT)
    upstream.routes["/v1/chat/completions"] = {"choices": []}

    result = subprocess.run(
        build_command(upstream, "claude", "--no-fit", "--", "--model", "a b"),
        input="stdin text",
        capture_output=True,
        text=True,
    )

    assert result.returncode == 7, result.stderr
    port, *observations = json.loads(result.stdout)
    assert observations == [[200, 401], 0o600, "stdin text", ["--model", "a b"]]
    [(_, headers, body)] = upstream.requests[1:]
    assert "authorization" not in headers
    assert "x-api-key" not in headers
    assert [message["role"] for message in body["messages"]] == [
        "user",
        "assistant",
        "user",
    ]
    assert "Late." in json.dumps(body["messages"][-1])
    assert "rewritten: 1," in result.stderr.splitlines()[-1]
    with pytest.raises(ConnectionRefusedError):
        socket.create_connection(("127.0.0.1", port))


@pytest.mark.parametrize("agent_name", AGENT_NAMES)
def test_proxy_key_is_not_in_process_list(upstream, install_agent, agent_name):
    source = """
import os, sys
key = os.environ.get("DEVROLE_PROXY_KEY") or os.environ["ANTHROPIC_AUTH_TOKEN"]
print(len(key), key in str(sys.argv))
"""
    install_agent(agent_name, source)

    output = subprocess.check_output(build_command(upstream, agent_name), text=True)

    assert output == "64 False\n"


def test_dry_run_forwards_original_request(upstream, install_agent):
    install_agent("claude", HTTP_AGENT)
    upstream.routes["/v1/chat/completions"] = {"choices": []}

    result = subprocess.run(
        build_command(upstream, "claude", "--no-fit"),
        env=os.environ | {"DEVROLE_DRY_RUN": "1"},
        input="",
        capture_output=True,
        text=True,
    )

    _, _, body = upstream.requests[-1]
    assert body["messages"][2] == {"role": "developer", "content": "Late."}
    assert "Dry run: every request is forwarded unchanged" in result.stderr


def test_summary_has_most_frequent_rejection(upstream, install_agent):
    install_agent("opencode", POSTING_AGENT)
    messages = ["Too long: 10.", "Another.", "Too long: 20\x1b\nupstream-key."]
    messages.insert(0, messages[-1].replace("20", "5"))
    upstream.routes["/v1/chat/completions"] = lambda: (
        400,
        {"error": {"message": messages.pop(0)}},
    )
    body = json.dumps(build_request("U"))

    result = subprocess.run(
        build_command(upstream, "opencode", "--no-fit", "--", *[body] * 4),
        env=os.environ | {"DEVROLE_API_KEY": "upstream-key"},
        capture_output=True,
        text=True,
    )

    assert result.stderr.splitlines()[-2] == (
        "devrole: Most frequent rejection (2 of 4): "
        "HTTP 400: Too long: 20\\u001b (key)."
    )


def test_upstream_is_probed_before_first_request(upstream, install_agent):
    install_agent("opencode", "import sys; sys.stdin.read()")

    with subprocess.Popen(
        build_command(upstream, "opencode"),
        env=os.environ | {"DEVROLE_API_KEY": "upstream-key"},
        stdin=subprocess.PIPE,
    ):
        [headers, *_] = wait_until(
            lambda: [
                headers for path, headers, _ in upstream.requests if path == "/props"
            ]
        )

    assert headers["authorization"] == "Bearer upstream-key"


@pytest.mark.parametrize(
    ("flags", "has_switch", "is_added"),
    [
        ([], True, True),
        ([], False, False),
        (["--context-size", "65535"], True, False),
        (["--context-size", "65535", "--preserve-reasoning"], True, True),
        (["--no-preserve-reasoning"], True, False),
        (["--dry-run"], True, False),
    ],
)
def test_reasoning_switch(upstream, install_agent, flags, has_switch, is_added):
    def count_tokens():
        arguments = upstream.requests[-1][2].get("chat_template_kwargs", {})
        return {"count": 20 if has_switch and "preserve_thinking" in arguments else 10}

    install_agent("opencode", POSTING_AGENT)
    upstream.routes["/v1/models"]["data"][0]["owned_by"] = "vllm"
    upstream.routes["/tokenize"] = count_tokens
    upstream.routes["/v1/chat/completions"] = {"choices": []}
    own_arguments = [{"enable_thinking": True}, {"preserve_thinking": False}]
    bodies = [
        json.dumps(build_request("U", chat_template_kwargs=arguments))
        for arguments in own_arguments
    ]

    subprocess.run(
        build_command(upstream, "opencode", *flags, "--", *bodies),
        capture_output=True,
        check=True,
    )

    first_arguments, second_arguments = [
        body["chat_template_kwargs"]
        for path, _, body in upstream.requests
        if path == "/v1/chat/completions"
    ]
    assert first_arguments["enable_thinking"]
    assert first_arguments.get("preserve_thinking", False) == is_added
    assert second_arguments == own_arguments[1]


def test_printed_command_keeps_dry_run(upstream):
    result = run_cli(
        "launch", "codex", "--upstream", upstream.url, "--print", "--dry-run"
    )

    assert result.stdout.splitlines()[0].endswith(" --dry-run")


@pytest.mark.parametrize(
    ("signal_number", "status"), [(signal.SIGINT, -2), (signal.SIGKILL, 137)]
)
def test_fatal_signal_sets_exit_status(upstream, install_agent, signal_number, status):
    source = f"""
import signal
signal.signal(signal.SIGINT, signal.SIG_DFL)
signal.raise_signal({signal_number})
"""
    install_agent("opencode", source)

    result = subprocess.run(build_command(upstream, "opencode"), capture_output=True)

    assert result.returncode == status
    assert b"Requests: 0," in result.stderr


def reset_signals():
    """Undo the SIG_IGN that a background job or nohup inherits."""
    for signal_number in (signal.SIGINT, signal.SIGHUP):
        signal.signal(signal_number, signal.SIG_DFL)


def test_signals_are_forwarded_without_terminal(upstream, install_agent, tmp_path):
    install_agent("opencode", SIGNAL_AGENT)
    events_path = tmp_path / "events"

    with run_signal_agent(upstream, events_path, preexec_fn=reset_signals) as process:
        for name in ("SIGINT", "SIGHUP", "SIGTERM"):
            process.send_signal(signal.Signals[name])
            wait_until(lambda name=name: name in events_path.read_text())
        process.send_signal(signal.SIGUSR1)

        assert process.wait() == 3


def test_ctrl_c_reaches_agent_once(upstream, install_agent, tmp_path):
    install_agent("opencode", SIGNAL_AGENT)
    events_path = tmp_path / "events"
    controller, terminal = pty.openpty()

    def attach_terminal():
        reset_signals()
        os.dup2(terminal, 0)
        fcntl.ioctl(0, termios.TIOCSCTTY)

    with run_signal_agent(upstream, events_path, preexec_fn=attach_terminal) as process:
        # Two pending signals would merge, so the agent must take the first one alone.
        process.suspend()
        os.write(controller, b"\x03")
        wait_until(lambda: "SIGINT" in events_path.read_text())
        process.resume()
        process.terminate()
        wait_until(lambda: "SIGTERM" in events_path.read_text())
        process.send_signal(signal.SIGUSR1)

        assert process.wait() == 3
    os.close(controller)
    os.close(terminal)
    assert events_path.read_text().split() == ["ready", "SIGINT", "SIGTERM"]


def test_launcher_stops_and_continues_with_agent(upstream, install_agent, tmp_path):
    install_agent("opencode", SIGNAL_AGENT)

    with run_signal_agent(upstream, tmp_path / "events") as process:
        [agent] = process.children()
        agent.suspend()
        wait_until(lambda: process.status() == psutil.STATUS_STOPPED)
        process.resume()
        process.send_signal(signal.SIGUSR1)

        assert process.wait(timeout=60) == 3


def test_missing_agent_names_its_package(upstream, install_agent):
    result = run_cli("launch", "codex", "--upstream", upstream.url)

    assert result.returncode == 2
    assert "npm install -g @openai/codex" in result.stderr
    assert upstream.requests == []


def test_unreachable_upstream_is_reported_without_query():
    url = f"http://127.0.0.1:{find_free_port()}"

    result = run_cli("launch", "codex", "--print", "--upstream", f"{url}?key=secret")

    assert result.returncode == 2
    assert f"no response from {url} " in result.stderr
    assert "Start the server" in result.stderr
    assert "secret" not in result.stderr


def test_invalid_api_key_is_reported(upstream):
    arguments = ["launch", "codex", "--print", "--upstream", upstream.url]

    result = run_cli(*arguments, env={"DEVROLE_API_KEY": "two\nlines"})

    assert "printable ASCII" in result.stderr


def test_unwritable_log_file_is_reported(upstream, install_agent, tmp_path):
    install_agent("pi", "")

    result = run_cli("launch", "pi", "--upstream", upstream.url, "--log-file", tmp_path)

    assert result.returncode == 2
    assert f"cannot write to {tmp_path}" in result.stderr


def test_printed_command_runs_in_shell(upstream, install_agent):
    source = "import os, sys; print(os.environ['ANTHROPIC_MODEL'], sys.argv[3:])"
    install_agent("claude", source)
    name = "it's $(a) `model`"

    result = run_cli(
        *("launch", "claude", "--upstream", upstream.url, "--print", "--model", name),
        *("--", "two\nlines"),
        env={"DEVROLE_API_KEY": "upstream-key"},
    )

    assert "upstream-key" not in result.stdout + result.stderr
    output = subprocess.check_output(["/bin/sh", "-c", result.stdout], text=True)
    assert output == f"{name} ['two\\nlines']\n"


def test_context_size_flag_overrides_upstream(upstream):
    result = run_cli(
        "launch", "codex", "--upstream", upstream.url, "--print", "--context-size", 4096
    )

    assert "model_context_window=4096 " in result.stdout
    assert "Warning" not in result.stderr


def test_slow_upstream_causes_progress_message(upstream, monkeypatch):
    # The package's attribute of the same name is the command, not the module.
    module = import_module("devrole_middleware.cli.launch")
    monkeypatch.setattr(module, "_PROGRESS_DELAY_SECONDS", 0)

    result = run_cli("launch", "codex", "--upstream", upstream.url, "--print")

    assert "Waiting for the upstream" in result.stderr


def test_unknown_context_size_causes_warning(upstream):
    upstream.routes["/v1/models"] = {"data": [{"id": "local"}]}

    result = run_cli("launch", "codex", "--upstream", upstream.url, "--print")

    assert "--context-size" in result.stderr


@pytest.mark.parametrize(
    ("no_proxy", "expected"),
    [("", "127.0.0.1"), (".corp", ".corp,127.0.0.1"), ("*", "'*'")],
)
@pytest.mark.parametrize("variable", ["HTTP_PROXY", "HTTPS_PROXY", "all_proxy"])
def test_agent_bypasses_forward_proxy(upstream, variable, no_proxy, expected):
    env = {variable: "http://127.0.0.1:9", "NO_PROXY": no_proxy}

    result = run_cli("launch", "codex", "--upstream", upstream.url, "--print", env=env)

    assert re.findall(r"(?i)no_proxy=(\S+)", result.stdout) == [expected, expected]


def test_agent_bypasses_forward_proxy_in_its_settings(upstream):
    result = run_cli("launch", "claude", "--upstream", upstream.url, "--print")

    assert re.search(r"NO_PROXY=\S*127\.0\.0\.1", result.stdout)


def test_upstream_variable_is_removed_from_agent_environment(
    upstream, install_agent, tmp_path
):
    install_agent("pi", "import os; print(os.environ.get('DEVROLE_UPSTREAM'))")

    result = subprocess.run(
        [*CLI_COMMAND, "launch", "pi", "--log-file", tmp_path / "proxy.log"],
        env=os.environ | {"DEVROLE_UPSTREAM": upstream.url},
        capture_output=True,
        text=True,
    )

    assert (result.returncode, result.stdout) == (0, "None\n")
