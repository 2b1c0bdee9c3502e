"""Files of format version 1 open with every value. Never update these fixtures."""

import json
import shutil

import pytest

from devrole_middleware import Policy
from devrole_middleware.settings import load_settings

from .support.processes import TEMPLATES, run_cli

# Every key that release 0.1.0 accepts, at the top level and in a model's table.
CONFIG_FILE = """\
placement = "inline"
template = "gemma.jinja"
system_role = true
alternate = false
stored = false
note = "[{text}]"
max_body_size = 4096
on_rewrite = "builtins:repr"

[models]
"gpt-*" = "rename"
"gemma*" = { template = "gemma.jinja" }

[models."qwen3.8*"]
policy = "hoist-only"
system_role = false
alternate = true
stored = false
note = "({text})"

[paths]
"/my/chat" = "chat"
"/my/responses" = "responses"
"/my/messages" = "messages"
"/tokenize" = false
"""

# As release 0.2.0 writes it: indented, in ASCII, and without credentials. Only the
# file's name shows that this is a Messages request.
RECORDING_NAME = "20261201-120000-400-abcdefgh.messages.json"
RECORDING = r"""{
 "model": "m",
 "max_tokens": 16,
 "temperature": 0.7,
 "api_key": "(removed)",
 "extra_headers": {
  "x-tenant": "(removed)"
 },
 "messages": [
  {
   "role": "system",
   "content": "Be brief."
  },
  {
   "role": "user",
   "content": "Caf\u00e9 \ud83d\ude00"
  }
 ]
}"""


@pytest.fixture
def settings(tmp_path, monkeypatch):
    shutil.copy(TEMPLATES / "gemma.jinja", tmp_path)
    (tmp_path / "devrole.toml").write_text(CONFIG_FILE)
    monkeypatch.setenv("DEVROLE_CONFIG", str(tmp_path / "devrole.toml"))
    return load_settings({})


def test_config_file_sets_every_option(settings):
    def get_policy_fields(model):
        policy = settings.get_policy_config(model, "chat").policy
        names = ("placement", "system_role", "alternate", "stored", "note")
        return tuple(getattr(policy, name) for name in names)

    assert get_policy_fields("m") == ("inline", True, False, False, "[{text}]")
    assert get_policy_fields("qwen3.8") == (
        "hoist-only",
        False,
        True,
        False,
        "({text})",
    )
    assert get_policy_fields("gpt-5") == ("rename", True, False, True, Policy().note)
    assert get_policy_fields("gemma")[1:3] == (False, True)
    assert settings.max_body_size == 4096
    assert settings.on_rewrite is repr
    for api in ("chat", "responses", "messages"):
        assert settings.routes.match(f"/my/{api}").api == api
    assert settings.routes.match("/tokenize") is None


def test_recording_opens_with_every_field(tmp_path):
    path = tmp_path / RECORDING_NAME
    path.write_text(RECORDING)
    expected = json.loads(RECORDING)
    del expected["messages"][0]
    expected["system"] = "Be brief."
    assert json.loads(run_cli("explain", path, "--json").stdout) == expected
