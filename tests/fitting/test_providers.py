"""The placement that a provider's URL implies."""

import pytest

from devrole_middleware import Policy

# The expected placement, the API, the model (`-` for none) and the base URL.
CASES = """
rename chat gpt-5 https://api.openai.com/v1
rename chat gpt-5 EU.api.openai.com.
off responses gpt-5 https://api.openai.com/v1
off chat o4-mini https://api.openai.com/v1
rename chat gpt-4o https://acme.openai.azure.com/openai/v1
off chat o3 https://acme.openai.azure.com
off messages claude https://api.anthropic.com
hoist chat claude https://api.anthropic.com/v1
off chat m https://bedrock-runtime.us-east-1.amazonaws.com
hoist chat m https://bedrock-runtime.us-east-1.amazonaws.com/openai/v1
off chat gemini https://generativelanguage.googleapis.com/v1beta
hoist chat gemini https://generativelanguage.googleapis.com/v1beta/openai/
hoist chat qwen http://localhost:11434/api
hoist ollama qwen http://localhost:11434
hoist chat qwen http://localhost:11434/v1
hoist messages qwen http://localhost:11434
rename chat gpt-5 https://acme.services.ai.azure.com/openai/v1
off responses GPT-5 https://acme.cognitiveservices.azure.com/openai/v1
rename chat - https://acme.openai.azure.com/openai/deployments/gpt-4o
hoist chat gpt-oss-120b https://acme.openai.azure.com/openai/v1
hoist responses DeepSeek-V3 https://acme.openai.azure.com/openai/v1
off messages claude-opus-5 https://acme.services.ai.azure.com/anthropic/
off messages anthropic.claude-opus-5 https://bedrock-mantle.us-east-1.api.aws/anthropic
hoist messages qwen.qwen3 https://bedrock-mantle.us-east-1.api.aws/anthropic
hoist chat openai.gpt-oss-20b https://bedrock-mantle.us-east-1.api.aws/openai/v1
off messages claude https://bedrock.us-east-1.amazonaws.com/anthropic
off messages m https://aws-external-anthropic.us-east-1.api.aws
hoist messages claude https://aws-external-anthropic.example.com
hoist messages claude https://example.com
off responses gpt-5 https://chatgpt.com/backend-api/codex
hoist chat o3 https://api.fireworks.ai/inference/v1
hoist messages m https://api.deepseek.com/anthropic
hoist chat gpt-5 https://api.openai.com.example.com/v1
hoist chat gpt-5 https://notapi.openai.com/v1
hoist responses gpt-5 https://api.openai.com@example.com/api.openai.com
""".strip().splitlines()


@pytest.mark.parametrize("case", CASES)
def test_for_backend_selects_the_placement_by_url(case):
    placement, api, model, url = case.split()
    assert Policy.for_backend(url, model.strip("-"), api) == Policy(placement)
