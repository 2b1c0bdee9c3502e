"""Identifies hosted providers by URL. None is probed, and some need no `hoist`."""

import re

from ..apis import DIALECTS
from ..errors import require_choice
from ..network import get_hostname, split_url
from ..policy import Placement

_OPENAI = r"(.+\.)?api\.openai\.com"
_AZURE = (
    r".+\.(openai|cognitiveservices|(services|inference|models)\.ai)"
    r"\.azure\.(com|us|cn)"
    r"|.+\.azure\.openai\.com|.+\.api\.cognitive\.microsoft\.(com|us)"
)
_AWS_DOMAINS = (
    r"amazonaws\.(com|com\.cn|eu)|api\.amazonwebservices\.(com\.cn|eu)"
    r"|api\.aws(\.ic\.gov|\.scloud|\.hci\.ic\.gov)?|c2s\.ic\.gov|sc2s\.sgov\.gov"
    r"|csp\.hci\.ic\.gov|(cloud|api\.cloud-aws)\.adc-e\.uk"
)
_BEDROCK_RUNTIME = rf"bedrock-runtime(-fips)?\.[\w-]+\.({_AWS_DOMAINS})"
_AWS = rf"(bedrock[\w-]*|aws-external-anthropic)\.[\w-]+\.({_AWS_DOMAINS})"
_CLOUDS = rf"{_AZURE}|{_AWS}|.+\.googleapis\.com"
_OTHER_PROVIDERS = (
    r"(.+\.)?(anthropic\.com|chatgpt\.com|ollama\.com|openrouter\.ai|groq\.com"
    r"|together\.(ai|xyz)|fireworks\.ai|deepinfra\.com|cerebras\.ai|sambanova\.ai"
    r"|mistral\.ai|deepseek\.com|moonshot\.(ai|cn)|z\.ai|bigmodel\.cn|minimax\.io"
    r"|x\.ai|perplexity\.ai|cohere\.(ai|com)|novita\.ai|nebius\.(ai|com)"
    r"|siliconflow\.(cn|com))|router\.huggingface\.co|integrate\.api\.nvidia\.com"
    r"|dashscope[\w-]*\.aliyuncs\.com|models\.github\.ai"
)
_O_SERIES = r"(.+[/:])?o[1-9]"
_GPT = r"(.+[/:])?(chat)?gpt-?(?!-?oss)"
_MAX_MODEL_NAME_LENGTH = 200


def is_hosted_provider(base_url: str) -> bool:
    host = get_hostname(split_url(base_url))
    return bool(re.fullmatch(f"{_OPENAI}|{_CLOUDS}|{_OTHER_PROVIDERS}", host))


def get_provider_placement(base_url: str, model: str, api: str) -> Placement:
    """Return the placement for `model` on `api` at `base_url`; `hoist` if unknown."""
    require_choice("api", api, DIALECTS)
    url = split_url(base_url)
    host = get_hostname(url)
    segments = url.path.strip("/").split("/")
    if not model and "deployments" in segments[:-1]:
        model = segments[segments.index("deployments") + 1]
    model = model[:_MAX_MODEL_NAME_LENGTH].lower()

    if host == "chatgpt.com" and "codex" in segments:
        return "off"
    if api == "messages":
        if _serves_claude(host, model):
            return "off"
    elif _serves_openai_model(host, model):
        return "off" if api == "responses" or re.match(_O_SERIES, model) else "rename"

    # Bedrock's and Gemini's own formats have no instruction roles to rewrite, but
    # their OpenAI-compatible routes do.
    if "openai" in segments or segments[-1] in ("completions", "responses"):
        return "hoist"
    is_converse = re.fullmatch(_BEDROCK_RUNTIME, host) and segments[0] in ("", "model")
    if is_converse or host == "generativelanguage.googleapis.com":
        return "off"
    return "hoist"


def _serves_claude(host: str, model: str) -> bool:
    if not re.fullmatch(_CLOUDS, host):
        return host == "api.anthropic.com"
    return "claude" in model or not model or host.startswith("aws-external-anthropic.")


def _serves_openai_model(host: str, model: str) -> bool:
    if re.fullmatch(_AZURE, host):
        return bool(re.match(f"{_GPT}|{_O_SERIES}", model))
    return bool(re.fullmatch(_OPENAI, host))
