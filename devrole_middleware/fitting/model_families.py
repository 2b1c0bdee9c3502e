"""The requirements of model families, by model name.

A template that drops text returns no error, so only the model name identifies it.
`tests/real/test_model_families.py` derives each row from the real templates.
"""

import re
from copy import replace
from typing import NamedTuple

from ..network import get_hostname, split_url
from ..policy import REPAIR_NAMES, Policy

# These models name their base model, but have chat templates of their own.
_DERIVED_MODELS = (
    "nemotron|minitron|hermes|dolphin|distill|deepseek|orca|zephyr|openchat|tulu"
    "|tool-use|firefunction|functionary"
)
# A name that is only the family's, as in Ollama's `mistral` and `gemma:latest`.
_NO_VERSION = r"(?=-latest|-instruct|-v\d+|$)"
_GOOGLE = "generativelanguage.googleapis.com"
_MISTRAL = "mistral.ai"
_COHERE = "cohere.ai cohere.com"

_CALLS = "tool-arguments legacy-calls"
_TOOLS = f"{_CALLS} content-types result-order"
# `alternate` would otherwise put a blank user turn between a text and its call.
_ALTERNATE = "alternate call-text-result"
_MISTRAL_TOOLS = f"{_ALTERNATE} {_CALLS} orphan-results missing-results"
_MISTRAL_IDS = f"{_MISTRAL_TOOLS} short-call-ids misplaced-results"
_CALL_TEXT = f"{_TOOLS} call-text-result"


class ModelFamily(NamedTuple):
    """Models whose chat templates have the same requirements.

    Attributes:
        pattern: Matches whole words of a name in which `-` replaces each separator.
        changes: Repair names, `alternate` and `no-system-role`, separated by spaces.
        vendor_domains: Those of the vendor's own API, which uses no chat template.
    """

    name: str
    pattern: str
    changes: str
    vendor_domains: str = ""

    @property
    def requirements(self) -> Policy:
        """The policy that makes `changes`. Its placement is not a requirement."""
        changes = self.changes.split()
        return Policy(
            system_role="no-system-role" not in changes,
            alternate="alternate" in changes,
            repairs={name for name in REPAIR_NAMES if name in changes},
        )

    def add_requirements(self, policy: Policy) -> Policy:
        """Return `policy` with `changes`, unless its placement is `off`."""
        if policy.placement == "off":
            return policy
        requirements = self.requirements
        return replace(
            policy,
            system_role=policy.system_role and requirements.system_role,
            alternate=policy.alternate or requirements.alternate,
            repairs=policy.repairs | requirements.repairs,
        )


# Any backend may serve a name, so a row makes only changes that strict backends accept.
# That excludes `call-text`, which makes two assistant turns in a row, and the repairs
# of reasoning fields and effort levels. The first row that matches applies.
MODEL_FAMILIES = (
    ModelFamily("Hermes 2 Pro and 3", "hermes-?(2-pro|3)", f"{_CALL_TEXT} null-fields"),
    ModelFamily("LLaVA-NeXT Mistral", "llava-v?1-6-mistral", "text-blocks"),
    ModelFamily(
        "Gemma 1 and 2",
        f"gemma-?[12]|gemma-[27]b|(?<!diffusion-)gemma{_NO_VERSION}",
        f"no-system-role {_ALTERNATE}",
        _GOOGLE,
    ),
    ModelFamily("Gemma 3", "gemma-?3n?", f"{_ALTERNATE} system-blocks", _GOOGLE),
    ModelFamily(
        "Gemma 4",
        "gemma-?4|diffusion-?gemma",
        f"{_TOOLS} orphan-results tool-call-ids",
        _GOOGLE,
    ),
    ModelFamily(
        "Mistral 7B and Mixtral",
        f"mistral-7b|mixtral|mistral{_NO_VERSION}",
        f"no-system-role {_MISTRAL_IDS} content-types empty-turns",
        _MISTRAL,
    ),
    ModelFamily(
        "Mistral Nemo",
        "mistral-?nemo",
        f"no-system-role {_MISTRAL_IDS} content-types",
        _MISTRAL,
    ),
    ModelFamily(
        "Mistral Small 3.2",
        "mistral-small-?(3-2|2506)",
        f"{_MISTRAL_IDS} system-blocks",
        _MISTRAL,
    ),
    ModelFamily(
        "Ministral 3",
        r"ministral-?3|ministral-\d+b-2512",
        f"{_MISTRAL_TOOLS} empty-turns result-order",
        _MISTRAL,
    ),
    ModelFamily("Devstral", "devstral", f"{_CALLS} result-order text-blocks", _MISTRAL),
    ModelFamily(
        "Mistral Medium 3.5 and Large 4",
        "mistral-medium-?3-5|mistral-large-?4",
        f"{_TOOLS} user-first empty-turns orphan-results",
        _MISTRAL,
    ),
    ModelFamily(
        "Llama 3",
        r"llama-?v?3(p\d)?",
        f"{_CALL_TEXT} user-first parallel-calls null-fields",
        "api.llama.com",
    ),
    ModelFamily("Muse Glimmer", "muse-?glimmer", f"{_CALL_TEXT} tool-call-ids"),
    ModelFamily(
        "gpt-oss",
        "gpt-?oss",
        f"{_CALLS} content-types orphan-results parallel-calls null-fields",
        "api.openai.com",
    ),
    ModelFamily(
        "Qwen3.5 to Qwen3.8",
        "qwen-?3[-p][5-8](?!-bit)",
        f"{_TOOLS} user-first",
        "aliyuncs.com",
    ),
    ModelFamily("Aya", "aya-expanse|tiny-aya", _ALTERNATE, _COHERE),
    ModelFamily(
        "Command R7B and North", "command-r7b|north-mini-code", _CALL_TEXT, _COHERE
    ),
    ModelFamily(
        "Apriel 1.5 and 1.6",
        "apriel-?1-[56]",
        f"{_CALLS} content-types tool-call-ids text-blocks",
    ),
    ModelFamily("GigaChat 3", "gigachat-?3", f"{_CALLS} content-types parallel-calls"),
    ModelFamily("LLM-jp 4", "llm-jp-4", f"{_CALL_TEXT} orphan-results null-fields"),
    ModelFamily(
        "MiniMax-M1",
        "minimax-m1",
        f"{_CALL_TEXT} system-blocks null-fields",
        "minimax.io minimaxi.com",
    ),
    ModelFamily(
        "Solar Open",
        "solar-open",
        f"{_CALLS} content-types tool-call-ids call-text-result",
        "upstage.ai",
    ),
)


def find_model_family(url: str, model: str) -> ModelFamily | None:
    """Return the family of `model`; None if unknown or if `url` is its vendor's API."""
    name = re.sub(r"[^a-z0-9]+", "-", model.lower())
    host = "." + get_hostname(split_url(url))
    for family in MODEL_FAMILIES:
        other_words, match_count = re.subn(rf"\b({family.pattern})\b", "", name)
        if match_count:
            domains = tuple(f".{domain}" for domain in family.vendor_domains.split())
            if host.endswith(domains) or re.search(_DERIVED_MODELS, other_words):
                return None
            return family
    return None
