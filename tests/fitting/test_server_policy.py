"""`Policy.from_server`, and the manual's table for `Policy.from_template`."""

import pytest

from devrole_middleware import ConfigError, Policy
from devrole_middleware.fitting import server_policy

from ..support.fake_inference_server import FakeInferenceServer
from ..support.processes import TEMPLATES

POLICY_BY_TEMPLATE = {
    "muse_spark*": "keep",
    "qwen2*": "rename",
    "llama3*": "rename",
    "gemma4": "rename",
    "deepseekv3*": "hoist",
    "qwen3_[568]*": "hoist",
    "mistral_medium_3_5": "hoist",
    "cohere*": "hoist, alternate",
    "gemma": "hoist, no system role, alternate",
    "olmo3_instruct_v*": "hoist, no system role",
}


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


@pytest.mark.parametrize(("pattern", "expected"), POLICY_BY_TEMPLATE.items())
def test_template_gives_the_policy_of_its_family(pattern, expected):
    policy = Policy.from_template(min(TEMPLATES.glob(f"{pattern}.jinja")))
    assert (
        str(
            Policy(
                policy.placement,
                system_role=policy.system_role,
                alternate=policy.alternate,
            )
        )
        == expected
    )
