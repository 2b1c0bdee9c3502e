"""The model-name table follows from the templates of trl and of llama.cpp."""

import re

import pytest

from devrole_middleware import Policy, rewrite
from devrole_middleware.fitting.model_families import MODEL_FAMILIES
from devrole_middleware.fitting.probes import (
    ARGUMENT_VALUE,
    build_probe_request,
    find_render_error,
)

from ..support.processes import PARTS
from ..support.templates import TEMPLATE_PATHS, load_renderer

LLAMA_TEMPLATES = PARTS / "llama/llama.cpp/models/templates"
PATHS = [*TEMPLATE_PATHS, *sorted(LLAMA_TEMPLATES.glob("*.jinja"))]
# Each pattern matches the whole stem of a template's file.
PATTERNS_BY_FAMILY = {
    "Hermes 2 Pro and 3": "NousResearch-Hermes-.*",
    "LLaVA-NeXT Mistral": "llava_next",
    "Gemma 1 and 2": "gemma|google-gemma-2-.*",
    "Gemma 3": "gemma3",
    "Gemma 4": "gemma4.*|diffusion_gemma|google-gemma-4-.*",
    "Mistral 7B and Mixtral": r"mistral(_v\d)?|mistral_7b.*",
    "Mistral Nemo": "mistral_nemo|.*Mistral-Nemo.*",
    "Mistral Small 3.2": "Mistral-Small-3.2.*",
    "Ministral 3": ".*Ministral-3.*",
    "Devstral": ".*Devstral.*",
    "Mistral Medium 3.5 and Large 4": "mistral_(medium_3_5|large_4).*",
    "Llama 3": "llama3.*|meta-llama-Llama-3.*",
    "Muse Glimmer": "muse.glimmer.*",
    "gpt-oss": "gptoss|openai-gpt-oss.*",
    "Qwen3.5 to Qwen3.8": "qwen3_[568].*|Qwen3.5-.*",
    "Aya": "cohere2?",
    "Command R7B and North": ".*command-r7b.*|Cohere2MoE",
    "Apriel 1.5 and 1.6": ".*Apriel.*",
    "GigaChat 3": "GigaChat3.*",
    "LLM-jp 4": "llm-jp-.*",
    "MiniMax-M1": "MiniMax-M1",
    "Solar Open": ".*Solar-Open.*",
}


def find_error(path, role_sequence, policy):
    request = rewrite(build_probe_request(role_sequence), "chat", policy)
    renderer = load_renderer(path)
    prompt = renderer.render_conversation(request["messages"], request.get("tools", ()))
    if 0 < prompt.count(ARGUMENT_VALUE) < str(request).count(ARGUMENT_VALUE):
        return "silently drops a call"
    return find_render_error(prompt, request, "chat")


@pytest.mark.parametrize("family", MODEL_FAMILIES, ids=lambda family: family.name)
def test_row_is_the_portable_part_of_what_its_templates_need(family):
    pattern = PATTERNS_BY_FAMILY[family.name]
    paths = [path for path in PATHS if re.fullmatch(pattern, path.stem)]
    policies = [Policy.from_template(path) for path in paths]
    repairs = {name for policy in policies for name in policy.repairs}
    alternate = any(policy.alternate for policy in policies)
    if alternate or "call-text" in repairs:
        repairs = repairs - {"call-text"} | {"call-text-result"}
    # These depend on the server's converter, which a name does not identify.
    repairs -= {"tool-schemas", "tool-declarations", "attachments"}
    assert family.requirements == Policy(
        system_role=all(policy.system_role for policy in policies),
        alternate=alternate,
        repairs={name for name in repairs if "reasoning" not in name},
    )


def test_no_template_drops_text_under_the_policy_for_its_name():
    assert len(PATHS) > len(TEMPLATE_PATHS)
    failures = []
    for path in PATHS:
        policy = Policy()
        for family in MODEL_FAMILIES:
            if re.fullmatch(PATTERNS_BY_FAMILY[family.name], path.stem):
                policy = family.requirements
        role_sequences = ["SUAU", "KU", "SUUAU"]
        if not find_error(path, "UCTAU", policy):  # it supports tools
            role_sequences += ["SUCT", "SUXTXT", "UPTT", "UCTU"]
        failures += [
            (path.stem, role_sequence)
            for role_sequence in role_sequences
            if find_error(path, role_sequence, policy).startswith("silently drops")
        ]
    assert failures == []
