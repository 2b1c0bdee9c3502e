"""The policy search, driven by Jinja templates and by scripted backends."""

import json

import pytest

from devrole_middleware import Policy, rewrite
from devrole_middleware.apis import DIALECTS
from devrole_middleware.fitting.blocking import run_blocking
from devrole_middleware.fitting.policy_search import (
    search_policy,
)
from devrole_middleware.fitting.probe_runner import make_batch_renderer
from devrole_middleware.fitting.probes import (
    Rejection,
    find_markers,
)
from devrole_middleware.fitting.resolution import Limitation
from devrole_middleware.policy import EFFORT_LEVELS

from ..support.agent_loops import LOOP_CASES, build_loop_request, check_loop_prompt
from ..support.conversations import APIS
from ..support.processes import TEMPLATES
from ..support.templates import load_renderer

DEFAULT_POLICY = Policy()


class ScriptedBackend:
    """Renders every marker, unless `rejects` is true of the body's JSON."""

    def __init__(self, rejects=lambda text: False):
        self.rejects = rejects
        self.bodies = []

    def render_request(self, request):
        self.bodies.append(json.dumps(request))
        if self.rejects(self.bodies[-1]):
            return Rejection("No.")
        return " ".join(find_markers(request))

    def find_policy(self, base_policy=DEFAULT_POLICY, api="chat", **options):
        render = make_batch_renderer(self.render_request)
        return run_blocking(
            search_policy(render, base_policy, api, has_prompts=False, **options)
        )


def search_template(name, api="chat", base_policy=DEFAULT_POLICY, **options):
    renderer = load_renderer(TEMPLATES / f"{name}.jinja")
    render = make_batch_renderer(
        lambda request: renderer.render_conversation(*DIALECTS[api].to_chat(request))
    )
    return run_blocking(search_policy(render, base_policy, api, **options))


@pytest.mark.parametrize("api", APIS)
def test_lenient_backend_gets_no_repair_in_few_distinct_renders(api):
    backend = ScriptedBackend()
    result = backend.find_policy(api=api)
    assert result == (Policy("rename"), "", frozenset())
    assert len(set(backend.bodies)) == len(backend.bodies) <= 55


def test_backend_that_supports_everything_is_not_rewritten():
    result = ScriptedBackend().find_policy(supports_developer_role=True)
    assert result.policy == Policy("off")


@pytest.mark.parametrize("api", APIS)
def test_search_finds_mistral_nemo_policy_on_each_api(api):
    policy, error, _ = search_template("mistral_nemo", api)
    assert (policy.alternate, policy.system_role, error) == (True, False, "")
    assert policy.repairs >= {"short-call-ids", "missing-results", "misplaced-results"}
    assert "result-order" not in policy.repairs  # its prompt has the call ids


def test_template_without_tools_has_limitation_and_no_tool_repair():
    result = search_template("gemma3")
    assert result.limitations == {Limitation.TOOL_RESULTS}
    assert result.policy == Policy(
        alternate=True,
        repairs={"system-blocks", "attachments"},
        unsupported_features={"document", "binary-files"},
    )


@pytest.mark.parametrize("allow_lossy", [True, False])
def test_lossy_repair_needs_permission(allow_lossy):
    backend = ScriptedBackend(lambda text: "image_url" in text)
    policy, _, limitations = backend.find_policy(allow_lossy=allow_lossy)
    assert policy.repairs == ({"unsupported-images"} if allow_lossy else set())
    assert limitations == ({Limitation.IMAGES} if allow_lossy else set())


def test_image_is_moved_where_only_results_reject_it():
    def has_result_image(text):
        messages = json.loads(text)["messages"]
        return any(
            each["role"] == "tool" and "image_url" in str(each) for each in messages
        )

    assert ScriptedBackend(has_result_image).find_policy().policy.repairs == {
        "result-images"
    }


def test_calls_that_need_reasoning_are_not_a_limitation():
    def is_reasoning_missing(text):
        messages = json.loads(text)["messages"]
        return any(
            m.get("tool_calls") and not m.get("reasoning_content") for m in messages
        )

    result = ScriptedBackend(is_reasoning_missing).find_policy()
    assert (result.policy.repairs, result.limitations) == ({"missing-reasoning"}, set())


@pytest.mark.parametrize("api", APIS)
@pytest.mark.parametrize(("name", "feature"), LOOP_CASES)
def test_fitted_policy_does_not_repeat_the_tools(name, feature, api):
    path = TEMPLATES / f"{name}.jinja"
    policy = Policy.from_template(path, "inline")
    prompt, plain_prompt = (
        load_renderer(path).render_conversation(*DIALECTS[api].to_chat(request))
        for request in (
            rewrite(build_loop_request(api, feature), api, policy),
            build_loop_request(api),
        )
    )
    check_loop_prompt(prompt, plain_prompt)


def test_call_text_keeps_its_own_turn_where_that_repeats_nothing():
    assert "call-text" in search_template("llama3_1").policy.repairs
    assert "call-text-result" not in search_template("llama3_1").policy.repairs


def test_rejected_level_is_found_where_an_unknown_level_is_ignored():
    policy = ScriptedBackend(lambda text: '"high"' in text).find_policy().policy
    assert set(EFFORT_LEVELS) - policy.effort_levels == {"high"}
