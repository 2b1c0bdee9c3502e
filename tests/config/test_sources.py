"""Options from arguments, environment variables and the config file."""

import pickle
import re
import shutil
import tomllib
from dataclasses import fields

import pytest

from devrole_middleware import ConfigError, DevRoleMiddleware, Options, Policy, rewrite
from devrole_middleware.config.options import OPTIONS
from devrole_middleware.settings import load_settings

from ..support.adapters import CHAT, send_asgi_request
from ..support.conversations import build_request, encode_json
from ..support.processes import ROOT, TEMPLATES

GEMMA = TEMPLATES / "gemma.jinja"
# It uses only the keys of release 0.1.0.
VERSION_1_FILE = f"""\
policy = "inline"  # für alle
max_body_size = "1 KiB"
on_rewrite = "{__name__}:REPORTS.append"

[models]
"gpt-*" = "rename"
"gemma*" = {{ template = "gemma.jinja", note = "[{{text}}]" }}

[paths]
"/my/chat" = "chat"
"/tokenize" = false
"""
REPORTS = []


@pytest.fixture
def config_path(tmp_path, monkeypatch):
    shutil.copy(GEMMA, tmp_path)
    path = tmp_path / "devrole.toml"
    monkeypatch.setenv("DEVROLE_CONFIG", str(path))
    return path


def assert_applies_policy(expected, /, model="m", path=CHAT, **options):
    body = encode_json(build_request("SUDU", model=model))
    actual = send_asgi_request(body, path, **options).body
    assert actual == rewrite(body, policy=expected)


def get_policy(settings, model="m"):
    return settings.get_policy_config(model, "chat").policy


@pytest.mark.parametrize(
    "content",
    [
        VERSION_1_FILE.encode(),
        VERSION_1_FILE.replace("\n", "\r\n").encode("utf-8-sig"),
        VERSION_1_FILE.replace('"inline"', "' Inline'").encode(),
        VERSION_1_FILE.replace("1 KiB", "1\N{NO-BREAK SPACE}KiB").encode(),
    ],
    ids=["plain", "BOM and CRLF", "case and whitespace", "no-break space"],
)
def test_version_1_file_sets_its_options(config_path, content):
    config_path.write_bytes(content)
    assert_applies_policy("inline", path="/my/chat")
    assert_applies_policy("off", path="/tokenize")
    assert_applies_policy("rename", "gpt-5")
    gemma_policy = Policy(system_role=False, alternate=True, note="[{text}]")
    assert_applies_policy(gemma_policy, "gemma-2")
    assert REPORTS.pop().model == "gemma-2"
    assert send_asgi_request(b" " * 1025).status == 413


@pytest.mark.parametrize("name", ["fit", "repairs", "upstream", "dry_run"])
def test_version_1_file_may_name_model_after_later_option(config_path, name):
    config_path.write_text(f'[models]\n{name} = "rename"')
    assert_applies_policy("rename", name)


def test_file_sets_gateway_options(config_path):
    config_path.write_text(
        'dry_run = true\neffort_levels = "Low, high"\n'
        '[upstream]\n"qwen*" = "http://127.0.0.1:1"\n'
        '[upstream_api_key]\n"qwen*" = "secret"'
    )
    settings = load_settings({})
    assert settings.dry_run
    assert settings.upstream == {"qwen*": "http://127.0.0.1:1"}
    assert settings.upstream_api_key == {"qwen*": "secret"}
    assert set(get_policy(settings).effort_levels) == {"low", "high"}
    assert "secret" not in repr(settings)


def test_every_argument_and_policy_field_is_declared():
    names = {*Options.__annotations__, *(field.name for field in fields(Policy))}
    assert set(OPTIONS) == names - {"policy", "unsupported_features"}


@pytest.mark.parametrize("option", OPTIONS.values(), ids=list(OPTIONS))
def test_every_option_is_documented(option):
    page = (ROOT / "docs/options.md").read_text()
    assert f"| `{option.name}` |" in page
    assert (f"`{option.variable}`" in page) == bool(option.parse_text)


def test_documented_file_loads(config_path):
    page = (ROOT / "docs/options.md").read_text()
    [text] = re.findall(r"^```toml\n(.*?)^```", page, re.DOTALL | re.MULTILINE)
    config_path.write_text(text)
    settings = load_settings({})
    assert settings.upstream == tomllib.loads(text)["upstream"]
    assert get_policy(settings, "gpt-5").placement == "rename"
    assert get_policy(settings, "gpt-oss-20b").placement == "inline"
    assert not get_policy(settings, "gemma-2").system_role


@pytest.mark.parametrize(
    "value", ['["user-first", "Empty_Turns"]', '"user-first, empty-turns"']
)
def test_file_accepts_repairs_as_list_or_string(config_path, value):
    config_path.write_text(f"repairs = {value}")
    assert get_policy(load_settings({})).repairs == {"user-first", "empty-turns"}


def test_arguments_override_variables_which_override_file(config_path, monkeypatch):
    config_path.write_text('[policy]\nplacement = "rename"\nalternate = true')
    assert_applies_policy(Policy("rename", alternate=True))
    monkeypatch.setenv("DEVROLE_POLICY", "INLINE\r")
    assert_applies_policy(Policy("inline", alternate=True))
    monkeypatch.setenv("DEVROLE_TEMPLATE", str(GEMMA))
    assert_applies_policy(Policy("inline", alternate=True, system_role=False))
    assert_applies_policy("hoist", policy="hoist")


def test_overridden_template_is_not_loaded(config_path):
    config_path.write_text('template = "a.jinja"\n[models.m]\ntemplate = "b.jinja"')
    assert_applies_policy(
        "inline", template=None, policy="rename", models={"m": "inline"}
    )


def test_default_placement_yields_to_every_source(config_path, monkeypatch):
    config_path.write_text("[models.qwen]\nstored = false")
    settings = load_settings({}, default_placement="inline")
    assert get_policy(settings) == Policy("inline")
    assert get_policy(settings, "qwen") == Policy("inline", stored=False)
    monkeypatch.setenv("DEVROLE_POLICY", "hoist-all")
    settings = load_settings({}, default_placement="inline")
    assert get_policy(settings) == Policy("hoist-all")


def test_variables_set_their_options(monkeypatch):
    variables = {
        "POLICY": "inline",
        "SYSTEM_ROLE": "No",
        "ALTERNATE": "1",
        "STORED": "false",
        "REPAIR": "user-first, empty-turns",
        "NOTE": "[{text}]",
        "FIT": "off",
        "DRY_RUN": "TRUE",
        "UPSTREAM": " http://127.0.0.1:1\r",
        "API_KEY": "secret",
        "MAX_BODY_SIZE": "2 MB",
        "MODELS": "gpt-*=rename, o1=off q*=hoist-all",
        "PATHS": "/x=Chat,/tokenize=off",
    }
    for name, value in variables.items():
        monkeypatch.setenv(f"DEVROLE_{name}", value)
    settings = load_settings({})
    assert get_policy(settings) == Policy(
        "inline",
        system_role=False,
        alternate=True,
        stored=False,
        repairs={"user-first", "empty-turns"},
        note="[{text}]",
    )
    assert (settings.fit, settings.dry_run) == (False, True)
    assert settings.upstream == "http://127.0.0.1:1"
    assert settings.upstream_api_key == "secret"
    assert settings.max_body_size == 2_000_000
    placements = [get_policy(settings, name).placement for name in ("gpt-5", "o1", "q")]
    assert placements == ["rename", "off", "hoist-all"]
    assert settings.routes.match("/x").api == "chat"
    assert settings.routes.match("/tokenize") is None


@pytest.mark.parametrize(
    "name",
    [
        "MY_DEVROLE_CONFIG",
        "OLD_DEVROLE_POLICY",
        "XDEVROLE_TEMPLATE",
        "DEV_DEVROLE_CONFIG",
        "DEVROLE_TEMPLATE_DIR",
        "DEVROLE_CONFIG_2",
        "DEVROLE_MODEL",
        "DEVROLE_PORT",
        "DEVROLE_SERVICE_HOST",
    ],
)
def test_unrelated_variable_is_ignored(monkeypatch, name):
    monkeypatch.setenv(name, "x")
    assert_applies_policy("hoist")


def test_empty_variable_is_ignored(monkeypatch):
    monkeypatch.setenv("DEVROLE_POLICY", "")
    monkeypatch.setenv("DEVROLE_CONFIG", " ")
    assert_applies_policy("hoist")


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("DEVROLE_POLICY", "inlin", "DEVROLE_POLICY: .*'inlin'"),
        ("DEVROLE_DRY_RUN", "maybe", "DEVROLE_DRY_RUN: .*true or false"),
        ("DEVROLE_MODELS", "inline", "DEVROLE_MODELS: .*NAME=VALUE"),
        ("DEVROLE_MODELS", "q*=inlin", "'inlin'; choose from hoist"),
        ("DEVROLE_POLCY", "inline", "mean DEVROLE_POLICY"),
        ("DEV_ROLE_CONFIG", "x", "mean DEVROLE_CONFIG"),
        ("devrole_policy", "inline", "mean DEVROLE_POLICY"),
        ("DEVROLE_DRYRUN", "1", "mean DEVROLE_DRY_RUN"),
    ],
)
def test_invalid_variable_is_named(monkeypatch, name, value, message):
    monkeypatch.setenv(name, value)
    with pytest.raises(ConfigError, match=message):
        DevRoleMiddleware(None)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b'polcy = "inline"', "'polcy'"),
        (b'policy = "inlined"', "'inlined'; choose from hoist"),
        (b"policy = inline", "line 1"),
        (b'alternate = "yes"', "alternate must be true or false"),
        (b'fit = "yes"', "devrole.toml: fit must be true or false, not 'yes'"),
        (b'max_body_size = "big"', "'big'"),
        (b"max_body_size = 0", "positive number of bytes"),
        (b"upstream = 8080", "upstream must be a URL"),
        (b'template = "missing.jinja"', "'missing.jinja' is not a file"),
        (b'on_rewrite = "no.such:function"', "on_rewrite"),
        (b'policy = "off"\nplacement = "hoist"', "placement is given twice"),
        (b"[models.a]\nalternat = true", r"\[models\] 'a': unknown key 'alternat'"),
        (b'[models.a]\ntemplate = "x.jinja"', r"devrole.toml: \[models\] 'a': "),
        (b'[models]\nqwen3.8 = "inline"', "needs quotes"),
        (b'[upstream]\nqwen3.8 = "http://a"', "needs quotes"),
        (b'[models]\npolicy = "inline"', "move it above"),
        (b'[models]\nupstream = "http://a"', "move it above"),
        (b'[upstream]\n"q*" = "http://a"\npolicy = "inline"', "move it above"),
        (b'[[models]]\na = "off"', "must be a table"),
        (b'[paths]\n"/a" = "chats"', "'chats'"),
        ('policy = "inline"'.encode("utf-16"), "save it as UTF-8"),
        (None, "No such file"),
    ],
)
def test_invalid_file_is_named(config_path, content, message):
    if content:
        config_path.write_bytes(content)
    with pytest.raises(ConfigError, match=message):
        DevRoleMiddleware(None)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"template": GEMMA, "policy": Policy()}, "cannot be combined"),
        ({"dry_run": "no"}, "dry_run must be true or false"),
        ({"upstream_api_key": b"secret"}, "must be a string[^']*'s globs and strings$"),
        ({"upstream_api_key": {"a": "k"}, "upstream": "http://a"}, "only if upstream"),
        ({"upstream_api_key": {"b": "k"}, "upstream": {"a": "http://a"}}, "glob 'b'"),
    ],
)
def test_invalid_argument_is_named(options, message):
    with pytest.raises(ConfigError, match=message):
        DevRoleMiddleware(None, **options)


def test_model_assignment_takes_placement_or_template(monkeypatch):
    monkeypatch.setenv("DEVROLE_MODELS", f"gemma* = {GEMMA}, qwen3.8*=Hoist_All")
    assert_applies_policy(Policy.from_template(GEMMA), "gemma-2")
    assert_applies_policy("hoist-all", "qwen3.8-27b")


def test_settings_can_be_pickled_for_workers():
    settings = load_settings({"models": {"q*": "inline"}, "upstream": {"q*": "a:1"}})
    assert get_policy(pickle.loads(pickle.dumps(settings)), "q") == Policy("inline")
