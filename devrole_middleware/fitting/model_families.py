"""The requirements of model families, by model name.

The name is the only defence against a template that drops text and never rejects.
`tests/fitting/test_model_families.py` derives each row from the real templates.
"""

import re
from copy import replace
from typing import NamedTuple

from ..network import get_hostname, split_url
from ..policy import Policy, RepairName

_MAX_MODEL_NAME_LENGTH = 300


class ModelFamily(NamedTuple):
    """Models whose chat templates have the same requirements.

    Attributes:
        pattern: Matches whole words of a name in which `-` replaces each separator.
        vendor_domains: The vendor's own API, which does not use the template.
        requirements: Its placement is ignored.
    """

    name: str
    pattern: str
    vendor_domains: tuple[str, ...]
    requirements: Policy


_GOOGLE = ("generativelanguage.googleapis.com",)
_MISTRAL = ("mistral.ai",)
# These models name their base model, but have chat templates of their own.
_DERIVED_MODELS = r"nemotron|minitron|hermes|dolphin|distill|orca|zephyr|openchat|tulu"
# A name that is only the family's, as in Ollama's `mistral` and `gemma:latest`.
_NO_VERSION = r"(?=-latest|-instruct|-v\d+|$)"

_TOOL_REPAIRS: set[RepairName] = {
    "tool-arguments",
    "result-order",
    "legacy-calls",
    "content-types",
}
_NEMO_REPAIRS: set[RepairName] = {
    *(_TOOL_REPAIRS - {"result-order"}),
    *("orphan-results", "short-call-ids", "missing-results", "misplaced-results"),
    "call-text",
}

# No row has a repair of reasoning fields or effort levels. Servers differ in which they
# accept, so such a repair could cause a rejection.
MODEL_FAMILIES = (
    ModelFamily(
        "Gemma 1 and 2",
        rf"gemma-?[12]|gemma-[27]b|(?<!diffusion-)gemma{_NO_VERSION}",
        _GOOGLE,
        Policy(system_role=False, alternate=True),
    ),
    ModelFamily(
        "Gemma 3",
        r"gemma-?3n?",
        _GOOGLE,
        Policy(alternate=True, repairs={"system-blocks"}),
    ),
    ModelFamily(
        "Gemma 4",
        r"gemma-?4|diffusion-?gemma",
        _GOOGLE,
        Policy(repairs={*_TOOL_REPAIRS, "orphan-results", "tool-call-ids"}),
    ),
    ModelFamily(
        "Mistral 7B and Mixtral",
        rf"mistral-7b|mixtral|mistral{_NO_VERSION}",
        _MISTRAL,
        Policy(
            system_role=False, alternate=True, repairs={*_NEMO_REPAIRS, "empty-turns"}
        ),
    ),
    ModelFamily(
        "Mistral Nemo",
        r"mistral-?nemo",
        _MISTRAL,
        Policy(system_role=False, alternate=True, repairs=_NEMO_REPAIRS),
    ),
    ModelFamily(
        "Mistral Medium 3.5 and Large 4",
        r"mistral-medium-?3-5|mistral-large-?4",
        _MISTRAL,
        Policy(repairs={*_TOOL_REPAIRS, "user-first", "empty-turns", "orphan-results"}),
    ),
    ModelFamily(
        "Llama 3",
        r"llama-?v?3(p\d)?",
        ("api.llama.com",),
        Policy(
            repairs={
                *_TOOL_REPAIRS,
                *("user-first", "parallel-calls", "call-text", "null-fields"),
            }
        ),
    ),
    ModelFamily(
        "gpt-oss",
        r"gpt-?oss",
        ("api.openai.com",),
        Policy(
            repairs={
                *_TOOL_REPAIRS - {"result-order"},
                *("orphan-results", "parallel-calls", "null-fields"),
            }
        ),
    ),
    ModelFamily(
        "Qwen3.5 to Qwen3.8",
        r"qwen-?3[-p][5-8](?!-bit)",
        ("aliyuncs.com",),
        Policy(repairs={*_TOOL_REPAIRS, "user-first"}),
    ),
    ModelFamily(
        "Aya",
        r"aya-expanse|tiny-aya",
        ("cohere.ai", "cohere.com"),
        Policy(alternate=True),
    ),
)


def find_model_family(url: str, model: str) -> ModelFamily | None:
    """Return the family of `model`; None if unknown or if `url` is its vendor's API."""
    name = re.sub(r"[^a-z0-9]+", "-", model[-_MAX_MODEL_NAME_LENGTH:].lower())
    if re.search(_DERIVED_MODELS, name):
        return None
    host = "." + get_hostname(split_url(url))
    for family in MODEL_FAMILIES:
        if re.search(rf"\b({family.pattern})\b", name):
            is_vendor = any(host.endswith(f".{each}") for each in family.vendor_domains)
            return None if is_vendor else family
    return None


def apply_model_family(policy: Policy, url: str, model: str, api: str) -> Policy:
    """Return `policy` with the requirements of the family of `model` added."""
    family = find_model_family(url, model)
    if family is None or policy.placement == "off":
        return policy
    requirements = family.requirements
    return replace(
        policy,
        system_role=policy.system_role and requirements.system_role,
        alternate=policy.alternate or requirements.alternate,
        repairs=policy.repairs | requirements.repairs,
    )
