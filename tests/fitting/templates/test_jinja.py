"""`Policy.from_template` fits real and synthetic Jinja templates."""

import re

import pytest

from devrole_middleware import ConfigError, Policy
from devrole_middleware.fitting.templates.jinja import TemplateRenderer
from devrole_middleware.fitting.templates.sources import Sources

from ...support.processes import QWEN, TEMPLATES
from ...support.templates import (
    TEMPLATE_PATHS,
    is_every_marker_rendered,
    list_supported_sequences,
)

# The others are earlier revisions of these.
LATEST_PATHS = [path for path in TEMPLATE_PATHS if not re.search(r"_v\d", path.stem)]


def build_template(condition="true"):
    """Build a template that prints the messages `m` for which `condition` holds."""
    body = "<|{{ m.role }}|>{{ m.content }}"
    return f"{{% for m in messages if {condition} %}}{body}{{% endfor %}}"


def list_failing_sequences(path, policy):
    sequences = list_supported_sequences(path)
    return [
        each for each in sequences if not is_every_marker_rendered(path, each, policy)
    ]


@pytest.mark.parametrize("path", LATEST_PATHS, ids=lambda path: path.stem)
def test_fitted_policy_renders_every_text(path):
    assert len(list_supported_sequences(path)) >= 30
    policy = Policy.from_template(path)
    assert list_failing_sequences(path, policy) == []
    if policy.placement.startswith("hoist"):
        assert list_failing_sequences(path, Policy.from_template(path, "inline")) == []


@pytest.mark.parametrize(
    ("repair", "expected"),
    [
        ("short-call-ids", {"mistral_nemo"}),
        ("missing-results", {"mistral_nemo"}),
        ("parallel-calls", {"gptoss", "llama3_1", "llama3_2"}),
        ("unsupported-images", set()),
    ],
)
def test_repair_is_enabled_only_where_it_is_needed(repair, expected):
    names = ["gemma3", "gemma4", "glm5", "gptoss", "llama3_1", "llama3_2"]
    names += ["mistral_large_4", "mistral_nemo", "qwen3_8"]
    policies = {
        name: Policy.from_template(TEMPLATES / f"{name}.jinja") for name in names
    }
    assert {name for name in names if repair in policies[name].repairs} == expected


def test_effort_levels_are_those_that_the_template_accepts():
    assert Policy.from_template(QWEN).effort_levels == {
        "none",
        "low",
        "medium",
        "xhigh",
    }


def test_orphan_between_turns_is_repaired_on_mistral_nemo():
    path = TEMPLATES / "mistral_nemo.jinja"
    assert is_every_marker_rendered(path, "SUAOU", Policy.from_template(path))


@pytest.mark.parametrize(
    "prefix",
    [
        "{% for tool in tools %}{{ tool.function.name }}{% endfor %}",
        "{% if not tools %}{{ raise_exception('Tools are required.') }}{% endif %}",
    ],
)
def test_template_that_requires_tools_is_fitted(prefix):
    template = build_template("m.role != 'system' or m == messages[0]")
    assert Policy.from_template(prefix + template) == Policy.from_template(template)


KNOWN_ROLES = "m.role in 'system developer user assistant tool'.split()"
FIRST_SYSTEM_ONLY = build_template("m.role != 'system' or m == messages[0]")
LIFTED_SYSTEM = build_template("m.role == 'system'") + build_template(
    "m.role != 'system'"
)


@pytest.mark.parametrize(
    ("source", "placement", "expected"),
    [
        (
            build_template("m.role in 'system developer user assistant'.split()"),
            "hoist",
            "keep",  # it drops files, and `off` would ignore `attachments`
        ),
        (build_template(KNOWN_ROLES), "hoist", "keep"),
        (build_template(), "hoist", "rename"),
        (build_template("m.role != 'developer'"), "inline", "rename"),
        (FIRST_SYSTEM_ONLY, "hoist", "hoist"),
        (FIRST_SYSTEM_ONLY, "hoist-all", "hoist-all"),
        (LIFTED_SYSTEM, "inline", "inline"),
    ],
)
def test_least_invasive_placement_is_chosen(source, placement, expected):
    policy = Policy.from_template(source, placement)
    assert (policy.placement, policy.system_role) == (expected, True)


def test_template_that_drops_system_text_gets_no_system_role():
    assert not Policy.from_template(build_template("m.role != 'system'")).system_role


def test_renderer_passes_none_for_no_tools():
    renderer = TemplateRenderer(Sources("{{ tools is none }}"))
    assert renderer.render_conversation([]) == "True"


@pytest.mark.parametrize(
    ("source", "placement", "message"),
    [
        ("{% if %}", "hoist", "not valid Jinja: line 1"),
        ("{% break %}", "hoist", "not valid Jinja: .*outside loop"),
        ("{{ raise_exception('No.') }}", "hoist", "user message: it raises 'No.'"),
        ("{{ messages.__class__.__mro__ }}", "hoist", "unsafe"),
        (
            "{% for m in messages %}{{ m.content[:12] }}{% endfor %}",
            "hoist",
            "no policy fits .* drops",
        ),
        (QWEN, "rename", "assistant / system / user under 'rename', it raises 'Sys"),
    ],
)
def test_error_names_the_cause(source, placement, message):
    with pytest.raises(ConfigError, match=message):
        Policy.from_template(source, placement)
