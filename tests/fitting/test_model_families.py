from copy import replace

import pytest

from devrole_middleware import Policy, rewrite
from devrole_middleware.apis import DIALECTS
from devrole_middleware.fitting.model_families import (
    MODEL_FAMILIES,
    find_model_family,
)
from devrole_middleware.fitting.probes import build_probe_request, find_markers

from ..support.conversations import APIS
from ..support.processes import ROOT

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
        Meta-Llama-3-8B-Instruct.Q5_K_M.gguf accounts/fireworks/models/llama-v3p1-8b
        groq/llama-3.3-70b-versatile""",
    "gpt-oss": "openai/gpt-oss-120b gpt-oss:20b gpt-oss-20b-mxfp4.gguf",
    "Qwen3.5 to Qwen3.8": """Qwen/Qwen3.5-9B qwen3.6:27b qwen/qwen3.6-35b-a3b
        Qwen/Qwen3.8-27B qwen3.8:27b Qwen3.8-27B-Q4_K_M.gguf qwen3p8-27b""",
    "Aya": "CohereLabs/aya-expanse-8b CohereLabs/tiny-aya-earth",
    "Mistral Small 3.2": """mistralai/Mistral-Small-3.2-24B-Instruct-2506
        mistral-small3.2:24b mistral-small-2506""",
    "Ministral 3": """mistralai/Ministral-3-14B-Reasoning-2512 ministral-3:8b
        mistralai/ministral-14b-2512""",
    "Devstral": "unsloth/Devstral-Small-2507-GGUF devstral:24b",
    "Muse Glimmer": "meta-models/Muse-Glimmer-30B muse-glimmer:30b",
    "Command R7B and North": """CohereLabs/c4ai-command-r7b-12-2024 command-r7b:7b
        CohereLabs/North-Mini-Code-1.0""",
    "Hermes 2 Pro and 3": """NousResearch/Hermes-2-Pro-Mistral-7B hermes3:8b
        nousresearch/hermes-3-llama-3.1-70b""",
    "LLaVA-NeXT Mistral": "llava-hf/llava-v1.6-mistral-7b-hf",
    "Apriel 1.5 and 1.6": "ServiceNow-AI/Apriel-1.6-15b-Thinker",
    "GigaChat 3": "ai-sage/GigaChat3.1-10B-A1.8B",
    "LLM-jp 4": "llm-jp/llm-jp-4.1-8b-thinking",
    "MiniMax-M1": "MiniMaxAI/MiniMax-M1-80k",
    "Solar Open": "upstage/Solar-Open-100B",
    None: """llama3-groq-tool-use:8b Groq/Llama-3-Groq-8B-Tool-Use MiniMaxAI/MiniMax-M2
        fireworks-ai/llama-3-firefunction-v2 deepseek-r1-llama3-8b ministral-3b
        nvidia/NVIDIA-Nemotron-3-Nano-30B nemotron-mini mistral-nemotron
        nvidia/Mistral-NeMo-Minitron-8B-Instruct nvidia/Llama-3.1-Nemotron-70B-Instruct
        Hermes-4-Llama-3.1-70B dolphin-mistral mistral-small:24b
        mistral-large-2411 mistralai/Ministral-8B-Instruct mistral/codestral-latest
        Qwen/Qwen3-8B qwen3:8b qwen3-coder Qwen3-0.6B tinyllama codellama:34b llama-4
        llama-3b embeddinggemma gpt-5 claude-sonnet-4-5 default""",
}


@pytest.mark.parametrize("api", APIS)
@pytest.mark.parametrize("family", MODEL_FAMILIES, ids=lambda family: family.name)
def test_valid_tool_loop_gets_no_blank_user_turn_and_no_assistant_run(family, api):
    request = build_probe_request("SUXTXTPTTAUXT", api)
    request = rewrite(request, api=api, policy=family.requirements)
    messages, _ = DIALECTS[api].to_chat(request)
    roles = " ".join(message["role"] for message in messages)
    if api != "responses":  # there, a text and its call are always separate items
        assert "assistant assistant" not in roles
    assert all(find_markers(m) for m in messages if m["role"] == "user")


@pytest.mark.parametrize("family", MODEL_FAMILIES, ids=lambda family: family.name)
def test_manual_lists_the_family(family):
    assert family.name in " ".join((ROOT / "docs/learning.md").read_text().split())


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
    family = find_model_family("", "gemma3")
    expected = replace(
        policy, alternate=True, repairs={"item-types", *family.requirements.repairs}
    )
    assert family.add_requirements(policy) == expected
