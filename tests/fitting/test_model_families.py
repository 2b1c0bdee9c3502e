from copy import replace

import pytest

from devrole_middleware import Policy
from devrole_middleware.fitting.blocking import run_blocking
from devrole_middleware.fitting.model_families import (
    MODEL_FAMILIES,
    apply_model_family,
    find_model_family,
)
from devrole_middleware.fitting.policy_search import search_policy
from devrole_middleware.fitting.probe_runner import make_batch_renderer
from devrole_middleware.fitting.templates.jinja import TemplateRenderer
from devrole_middleware.fitting.templates.sources import load_templates

from ..support.processes import ROOT, TEMPLATES

SERVER_SPECIFIC_REPAIRS = {"reasoning-fields", "reasoning-rename", "missing-reasoning"}
TEMPLATES_BY_FAMILY = {
    "Gemma 1 and 2": ["gemma"],
    "Gemma 3": ["gemma3"],
    "Gemma 4": ["gemma4", "gemma4_v2", "gemma4_v10", "diffusion_gemma"],
    "Mistral 7B and Mixtral": [
        "mistral",
        "mistral_v2",
        "mistral_v3",
        "mistral_7b_v0_3",
    ],
    "Mistral Nemo": ["mistral_nemo"],
    "Mistral Medium 3.5 and Large 4": ["mistral_medium_3_5", "mistral_large_4"],
    "Llama 3": ["llama3", "llama3_1", "llama3_1_v2", "llama3_2"],
    "gpt-oss": ["gptoss"],
    "Qwen3.5 to Qwen3.8": ["qwen3_5_think", "qwen3_6", "qwen3_8"],
    "Aya": ["cohere", "cohere2"],
}
NAMES_BY_FAMILY = {
    "Gemma 1 and 2": """google/gemma-2-9b-it gemma2:27b gemma:2b google/gemma-7b-it
        gemma-1.1-2b-it.Q4_K_M.gguf gemma:latest gemma2-9b-it""",
    "Gemma 3": r"""google/gemma-3-4b-it gemma3:1b google/gemma-3-27b-it:free
        gemma3n:e4b google_gemma-3-12b-it-Q4_K_M.gguf C:\models\gemma-3-4b\model.gguf
        mlx-community/gemma-3-4b-it-4bit google/gemma-3-12b@q4_k_m""",
    "Gemma 4": """google/gemma-4-E2B-it gemma4:31b google/diffusiongemma-26B-A4B-it
        diffusion-gemma:latest""",
    "Mistral 7B and Mixtral": """mistralai/Mistral-7B-Instruct-v0.3 mistral mistral:7b
        mistral:latest mixtral:8x7b mistralai/mixtral-8x22b-instruct""",
    "Mistral Nemo": """mistralai/Mistral-Nemo-Instruct-2407 mistral-nemo:12b
        mistralai/mistral-nemo /models/Mistral-Nemo-Instruct-2407-Q4_K_M.gguf
        hf.co/bartowski/Mistral-Nemo-Instruct-2407-GGUF:Q8_0 open-mistral-nemo""",
    "Mistral Medium 3.5 and Large 4": """mistralai/Mistral-Medium-3.5-128B
        mistral-medium-3.5:128b mistralai/Mistral-Large-4-1T-A52B""",
    "Llama 3": """meta-llama/Llama-3.1-8B-Instruct llama3.2:3b llama-3.3-70b-versatile
        Meta-Llama-3-8B-Instruct.Q5_K_M.gguf accounts/fireworks/models/llama-v3p1-8b""",
    "gpt-oss": "openai/gpt-oss-120b gpt-oss:20b gpt-oss-20b-mxfp4.gguf",
    "Qwen3.5 to Qwen3.8": """Qwen/Qwen3.5-9B qwen3.6:27b qwen/qwen3.6-35b-a3b
        Qwen/Qwen3.8-27B qwen3.8:27b Qwen3.8-27B-Q4_K_M.gguf qwen3p8-27b""",
    "Aya": "CohereLabs/aya-expanse-8b CohereLabs/tiny-aya-earth",
    None: """nvidia/NVIDIA-Nemotron-3-Nano-30B nemotron-mini mistral-nemotron
        nvidia/Mistral-NeMo-Minitron-8B-Instruct nvidia/Llama-3.1-Nemotron-70B-Instruct
        NousResearch/Hermes-2-Pro-Mistral-7B dolphin-mistral mistral-small:24b
        mistral-large-2411 mistralai/Ministral-8B-Instruct mistral/codestral-latest
        Qwen/Qwen3-8B qwen3:8b qwen3-coder Qwen3-0.6B tinyllama codellama:34b llama-4
        llama-3b embeddinggemma gpt-5 claude-sonnet-4-5 default""",
}


def derive_requirements(template_name):
    renderer = TemplateRenderer(load_templates(TEMPLATES / f"{template_name}.jinja"))
    render = make_batch_renderer(renderer.render_probe)
    search = search_policy(
        render, Policy(), allow_lossy=False, fixed_fields={"effort_levels"}
    )
    result = run_blocking(search)
    assert not result.error
    return result.policy


@pytest.mark.parametrize("family", MODEL_FAMILIES, ids=lambda family: family.name)
def test_row_is_the_union_of_what_its_templates_need(family):
    policies = list(map(derive_requirements, TEMPLATES_BY_FAMILY[family.name]))
    repairs = set().union(*(each.repairs for each in policies))
    assert family.requirements == Policy(
        system_role=all(each.system_role for each in policies),
        alternate=any(each.alternate for each in policies),
        repairs=repairs - SERVER_SPECIFIC_REPAIRS,
    )


@pytest.mark.parametrize("family", MODEL_FAMILIES, ids=lambda family: family.name)
def test_manual_lists_the_row(family):
    requirements = str(family.requirements).removeprefix("hoist, ")
    manual = (ROOT / "docs/learning.md").read_text()
    assert f"| {family.name} | `{requirements}` |" in manual


@pytest.mark.parametrize("expected", NAMES_BY_FAMILY)
def test_family_is_found_in_each_spelling(expected):
    for model in NAMES_BY_FAMILY[expected].split():
        family = find_model_family("http://localhost:1234/v1", model)
        assert (model, family and family.name) == (model, expected)


@pytest.mark.parametrize(
    ("url", "model", "is_exempt"),
    [
        ("https://api.mistral.ai/v1", "open-mistral-nemo", True),
        ("https://dashscope-intl.aliyuncs.com/v1", "qwen3.8-27b", True),
        ("https://api.mistral.ai/v1", "gemma-3-4b", False),
        ("https://notmistral.ai/v1", "mistral-nemo", False),
        ("https://openrouter.ai/api/v1", "mistralai/mistral-nemo", False),
        ("", "mistral-nemo", False),
    ],
)
def test_only_the_vendors_own_api_is_exempt(url, model, is_exempt):
    assert (find_model_family(url, model) is None) == is_exempt


def test_name_only_adds_strictness():
    policy = Policy("inline", system_role=False, stored=False, repairs={"item-types"})
    requirements = find_model_family("", "gemma3").requirements
    expected = replace(
        policy, alternate=True, repairs={"item-types", *requirements.repairs}
    )
    assert apply_model_family(policy, "", "gemma3", "chat") == expected


def test_unknown_name_changes_nothing():
    policy = Policy()
    assert apply_model_family(policy, "", "claude-opus-4", "messages") is policy
