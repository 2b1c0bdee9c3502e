"""The flags and environment variables of `devrole serve`."""

import socket

import pytest

from devrole_middleware import Policy
from devrole_middleware.cli.serve import serve

from ..support.processes import QWEN, run_cli
from ..support.proxy import parse_serve_flags

UPSTREAM = ("--upstream", "127.0.0.1:1")
FLAG_VALUES = {
    "--host": "localhost",
    "--port": "9000",
    "--allow-host": "a.example",
    "--workers": "3",
    "--upstream": "127.0.0.1:2",
    "--timeout": "5",
    "--dry-run": None,
    "--flatten-tools": None,
    "--verbose": None,
    "--log-format": "json",
    "--record": "recordings",
    "--policy": "inline",
    "--template": str(QWEN),
    "--alternate": None,
    "--no-system-role": None,
    "--no-stored": None,
    "--repair": "user-first",
    "--effort-levels": "low,medium",
    "--metadata-fields": "client_metadata,store",
    "--no-fit": None,
    "--note": "[{text}]",
    "--models": "m*=off",
    "--max-body-size": "1kb",
    "--config": "devrole.toml",
    "--paths": "/custom=chat",
}


def describe_serve(*flags):
    """Return everything that `flags` and the environment configure."""
    config = parse_serve_flags(*flags)
    parameters = serve.make_context("serve", list(flags)).params
    settings = config.settings
    return (
        [parameters[name] for name in ("host", "port", "allow_host", "workers")],
        (config.upstream.base_url, config.idle_timeout_seconds, config.is_verbose),
        (config.log_format, bool(config.recorder), config.should_flatten_tools),
        (settings.fit, settings.dry_run, settings.max_body_size),
        (
            settings.routes.match("/custom"),
            settings.get_policy_config("m", "chat").policy,
        ),
    )


def test_flag_values_cover_every_flag():
    flags = {flag.replace("--no-", "--") for flag in FLAG_VALUES}
    assert flags == {parameter.opts[0] for parameter in serve.params}


@pytest.mark.parametrize(("flag", "value"), FLAG_VALUES.items())
def test_variable_equals_flag(flag, value, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "devrole.toml").write_text('policy = "rename"')
    monkeypatch.setenv("DEVROLE_UPSTREAM", "127.0.0.1:1")
    default = describe_serve()
    expected = describe_serve(flag, value) if value else describe_serve(flag)
    name = flag.removeprefix("--").removeprefix("no-").replace("-", "_").upper()
    boolean = "false" if flag.startswith("--no-") else "true"
    monkeypatch.setenv(f"DEVROLE_{name}", value or boolean)
    assert describe_serve() == expected != default


def test_flag_overrides_variable(monkeypatch):
    monkeypatch.setenv("DEVROLE_VERBOSE", "1")
    monkeypatch.setenv("DEVROLE_TIMEOUT", "5")
    config = parse_serve_flags(*UPSTREAM, "--no-verbose", "--timeout", "7")
    assert (config.is_verbose, config.idle_timeout_seconds) == (False, 7)


@pytest.mark.parametrize("value", ["", " ", "tcp://192.0.2.1:8787"])
def test_empty_or_kubernetes_port_variable_is_ignored(monkeypatch, value):
    monkeypatch.setenv("DEVROLE_PORT", value)
    assert serve.make_context("serve", []).params["port"] == 8787


def test_allow_host_variable_takes_list(monkeypatch):
    monkeypatch.setenv("DEVROLE_ALLOW_HOST", "a.example, b.example")
    allowed_hosts = serve.make_context("serve", []).params["allow_host"]
    assert allowed_hosts == ("a.example", "b.example")


def test_invalid_variable_is_named():
    result = run_cli("serve", *UPSTREAM, env={"DEVROLE_WORKERS": "many"})
    assert result.returncode == 2
    assert "DEVROLE_WORKERS" in result.stderr


def test_config_file_sets_upstream(tmp_path):
    path = tmp_path / "devrole.toml"
    path.write_text('upstream = "localhost:8080"')
    upstream = parse_serve_flags("--config", path).upstream
    assert upstream.base_url == "http://localhost:8080"


def test_upstream_table_is_rejected(tmp_path):
    path = tmp_path / "devrole.toml"
    path.write_text('[upstream]\n"qwen*" = "localhost:8080"')
    assert "one upstream URL" in run_cli("serve", "--config", path).stderr


def test_models_flag_takes_template():
    settings = parse_serve_flags(*UPSTREAM, "--models", f"qwen*={QWEN}").settings
    policy = settings.get_policy_config("qwen3", "chat").policy
    assert policy == Policy.from_template(QWEN) != Policy()


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ([], "no upstream is set"),
        (["--upstream", "ftp://h"], "upstream must be a URL"),
        (["--upstream", "http://h:port"], "upstream must be a URL"),
        (["--upstream", "http://me:SECRET@h"], "no credentials"),
        ([*UPSTREAM, "--upstream", "127.0.0.1:2?SECRET"], "--upstream takes one value"),
        ([*UPSTREAM, "--config", "a", "--config", "b"], "--config takes one value"),
        ([*UPSTREAM, "--policy", "hoisted"], "choose from hoist"),
        ([*UPSTREAM, "--models", "gpt"], "'gpt'"),
        ([*UPSTREAM, "--paths", "/a=b"], "choose from chat"),
        ([*UPSTREAM, "--config", "missing.toml"], "missing.toml"),
        ([*UPSTREAM, "--config", "~nouser/x"], "No such file"),
        ([*UPSTREAM, "--template", "{% break %}"], "not valid Jinja"),
        ([*UPSTREAM, "--repair", "all"], "user-first"),
        ([*UPSTREAM, "--timeout", "nan"], "positive number"),
        ([*UPSTREAM, "--log-format", "xml"], "'text', 'json'"),
        ([*UPSTREAM, "--record", "/dev/null/x"], "cannot record"),
        (UPSTREAM, "address already in use"),
    ],
)
def test_invalid_flag_is_named(flags, message):
    # With the port in use, a flag that is wrongly accepted cannot start a server.
    with socket.create_server(("127.0.0.1", 0)) as listener:
        result = run_cli("serve", "--port", listener.getsockname()[1], *flags)
    assert result.returncode == 2
    assert message.lower() in result.stderr.lower()
    assert "SECRET" not in result.stderr
