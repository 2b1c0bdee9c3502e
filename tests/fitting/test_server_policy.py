"""`Policy.from_server`, and the manual's table for `Policy.from_template`."""

import re
from copy import replace

import pytest

from devrole_middleware import ConfigError, Policy
from devrole_middleware.fitting import server_policy

from ..support.fake_inference_server import FakeInferenceServer
from ..support.processes import ROOT, TEMPLATES

FAMILY_ROWS = re.findall(
    r"^\| [^|]+ \| (`[a-z].*`) \| `([a-z ,]+)` \|$",
    (ROOT / "docs/fitting.md").read_text().partition("| family |")[2],
    re.MULTILINE,
)


@pytest.fixture
def server(monkeypatch):
    server = FakeInferenceServer("vllm", {"m": "gemma"}, key="Bearer key")
    monkeypatch.setattr(server_policy, "send_probe", server.send)
    return server


def test_from_server_applies_the_placement(server):
    policy = Policy.from_server("upstream.test/v1", "m", "messages", "key", "inline")
    assert (policy.placement, policy.system_role) == ("inline", False)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"api_key": "wrong"}, "cannot probe 'm' at http://upstream.test: HTTP 401"),
        ({"model": "absent"}, "no such model"),
        ({"placement": "rename"}, "no policy fits 'm'"),
        ({"api": "completions"}, "unknown api"),
        ({"base_url": "https://api.openai.com/v1"}, "use Policy.for_backend"),
    ],
)
def test_from_server_error_names_the_cause(server, arguments, message):
    defaults = {"base_url": "upstream.test", "model": "m", "api_key": "key"}
    with pytest.raises(ConfigError, match=message):
        Policy.from_server(**defaults | arguments)


def test_manual_gives_the_policy_of_each_family():
    assert len(FAMILY_ROWS) == 10
    for patterns, expected in FAMILY_ROWS:
        first_pattern = patterns.split("`")[1]
        policy = Policy.from_template(min(TEMPLATES.glob(f"{first_pattern}.jinja")))
        assert str(replace(policy, repairs=(), effort_levels=())) == expected, patterns
