"""`Policy`: how requests for one backend are rewritten."""

from collections.abc import Set
from dataclasses import KW_ONLY, dataclass, field
from os import PathLike
from typing import TYPE_CHECKING, Literal, get_args

from .errors import ConfigError, require_choice, require_extra

type Placement = Literal[
    "hoist", "inline", "hoist-only", "hoist-all", "rename", "keep", "off"
]
type RepairName = Literal[
    "user-first",
    "empty-turns",
    "assistant-runs",
    "orphan-results",
    "billing-line",
    "item-types",
    "system-blocks",
    "tool-arguments",
    "tool-call-ids",
    "short-call-ids",
    "missing-results",
    "misplaced-results",
    "result-order",
    "mixed-results",
    "parallel-calls",
    "call-text",
    "call-text-result",
    "call-text-reasoning",
    "legacy-calls",
    "content-types",
    "null-fields",
    "result-blocks",
    "text-blocks",
    "reasoning-fields",
    "reasoning-rename",
    "missing-reasoning",
    "reasoning-effort",
    "result-images",
    "tool-schemas",
    "tool-choice",
    "tool-declarations",
    "attachments",
    "hosted-calls",
    "unsupported-images",
    "encrypted-reasoning",
    "unsupported-reasoning",
    "empty-system",
    "metadata-fields",
]

PLACEMENTS: tuple[Placement, ...] = get_args(Placement.__value__)
REPAIR_NAMES: tuple[RepairName, ...] = get_args(RepairName.__value__)
EFFORT_LEVELS = ("none", "minimal", "low", "medium", "high", "xhigh", "max")
OUTPUT_LIMIT_FIELDS = ("max_tokens", "max_completion_tokens")
METADATA_FIELDS = (
    *("client_metadata", "metadata", "prompt_cache_key", "prompt_cache_retention"),
    *("safety_identifier", "store", "user", *OUTPUT_LIMIT_FIELDS),
)

# Backends differ in how much of these repairs they need, so fitting selects features.
REJECTED_SCHEMA_FEATURES = (
    *("boolean-schemas", "invalid-keywords", "unresolved-references", "null-in-enum"),
    *("unanchored-patterns", "extended-patterns", "overflowing-counts", "large-counts"),
    *("missing-descriptions", "missing-parameters", "missing-items"),
)
DROPPED_SCHEMA_FEATURES = (
    *("$ref", "anyOf", "oneOf", "const", "enum", "type-arrays", "nested-objects"),
    *(
        "array-items",
        "other-subschemas",
        "root-composition",
        "reserved-names",
        "bounds",
    ),
)
FEATURES_BY_REPAIR: dict[RepairName, tuple[str, ...]] = {
    "tool-schemas": REJECTED_SCHEMA_FEATURES + DROPPED_SCHEMA_FEATURES,
    "attachments": ("document", "search_result", "tool_reference", "binary-files"),
    "hosted-calls": ("hosted-history", "hosted-tools"),
}


@dataclass(frozen=True)
class Policy:
    """How requests for one backend are rewritten.

    Attributes:
        placement: Where instructions after the first turn go. `keep` leaves them
            as they are. `off` does too, and ignores the other fields.
        system_role: False if the backend accepts no system message, so the system
            prompt becomes a note too.
        alternate: True if the backend requires user and assistant turns to alternate.
        stored: False if the backend stores no Responses conversations.
        repairs: The names of the repairs to apply.
        effort_levels: The reasoning effort levels that the backend accepts. Any level
            enables the `reasoning-effort` repair.
        metadata_fields: The top-level fields that the backend rejects. Any name
            enables the `metadata-fields` repair.
        note: The template of an instruction inside a turn. `{text}` stands for the
            instruction.
        unsupported_features: Set by fitting, to limit a repair to the features that
            the backend lacks. A repair that has none of them here gets all.
    """

    placement: Placement = "hoist"
    _: KW_ONLY
    system_role: bool = True
    alternate: bool = False
    stored: bool = True
    repairs: Set[RepairName] = frozenset()
    effort_levels: Set[str] = frozenset()
    metadata_fields: Set[str] = frozenset()
    note: str = "<system-reminder>\n{text}\n</system-reminder>"
    unsupported_features: Set[str] = field(default=frozenset(), repr=False)
    if TYPE_CHECKING:  # they are derived, and so are no fields of the dataclass
        steps: frozenset[str] = field(init=False)
        note_affixes: list[str] = field(init=False)
        description: str = field(init=False)

    def __post_init__(self) -> None:
        require_choice("placement", self.placement, PLACEMENTS)
        for name in ("system_role", "alternate", "stored"):
            value = getattr(self, name)
            if not isinstance(value, bool):
                raise ConfigError(f"{name} must be true or false, not {value!r}")
        if not isinstance(self.note, str) or self.note.count("{text}") != 1:
            raise ConfigError(
                f"note must contain {{text}} exactly once, not {self.note!r}"
            )
        repairs = _parse_names("repairs", "repair", self.repairs, REPAIR_NAMES)
        levels = _parse_names(
            "effort_levels", "effort level", self.effort_levels, EFFORT_LEVELS
        )
        if levels:
            repairs |= {"reasoning-effort"}
        field_names = _parse_names(
            "metadata_fields", "metadata field", self.metadata_fields, METADATA_FIELDS
        )
        if field_names.issuperset(OUTPUT_LIMIT_FIELDS):
            raise ConfigError(
                "metadata_fields may have max_tokens or max_completion_tokens, not both"
            )
        if field_names:
            repairs |= {"metadata-fields"}
        object.__setattr__(self, "metadata_fields", field_names)
        object.__setattr__(self, "repairs", repairs)
        object.__setattr__(self, "effort_levels", levels)
        features = _resolve_features(repairs, self.unsupported_features)
        object.__setattr__(self, "unsupported_features", features)
        # Every request reads these. A `cached_property` would slow down every field.
        object.__setattr__(self, "steps", self._list_steps())
        object.__setattr__(self, "note_affixes", self.note.split("{text}"))
        object.__setattr__(self, "description", self._describe())

    def __str__(self) -> str:
        """List the placement and each requirement: `hoist, alternate, empty-turns`."""
        return self.description

    def _list_steps(self) -> frozenset[str]:
        """List the names of `repairs`, and of the steps that other fields imply."""
        names: set[str] = set(self.repairs)
        if self.alternate:
            names |= {"alternate", "user-first", "assistant-runs"}
        if not self.system_role:  # no provider deletes a billing line from a note
            names.add("billing-line")
        return frozenset(names)

    def _describe(self) -> str:
        requirements = {
            "no system role": not self.system_role,
            "alternate": self.alternate,
            "not stored": not self.stored,
        }
        levels = [level for level in EFFORT_LEVELS if level in self.effort_levels]
        details = {
            "reasoning-effort": "/".join(levels),
            "metadata-fields": "/".join(sorted(self.metadata_fields)),
        }
        labels = [
            self.placement,
            *(name for name in requirements if requirements[name]),
        ]
        for name in REPAIR_NAMES:
            if name in self.repairs:
                labels.append(f"{name} {details.get(name, '')}".rstrip())
        return ", ".join(labels)

    @staticmethod
    def from_template(
        source: str | PathLike[str], placement: Placement = "hoist"
    ) -> Policy:
        """Find the least invasive policy under which a template renders every text.

        Requires the `templates` extra.

        Args:
            source: Jinja text, a `.jinja` or GGUF file, a `tokenizer_config.json`,
                a model directory or a Hugging Face id.
            placement: Used if the template needs more than a rename.
        """
        with require_extra("templates"):
            from .fitting.templates.jinja import fit_to_template

        require_choice("placement", placement, PLACEMENTS)
        return fit_to_template(source, placement) or Policy(placement)

    @staticmethod
    def from_server(
        base_url: str,
        model: str = "",
        api: str = "chat",
        api_key: str | None = None,
        placement: Placement = "hoist",
    ) -> Policy:
        """Find the least invasive policy through a server's render endpoint.

        Args:
            base_url: The URL of the inference server.
            model: The model's name, if the server has more than one.
            api: `chat`, `responses`, `messages` or `ollama`.
            api_key: The server's key, if it requires one.
            placement: Used if the model needs more than a rename.

        Raises:
            ConfigError: The server cannot be probed.
        """
        from .fitting.server_policy import fit_to_server

        return fit_to_server(base_url, model, api, api_key, placement)

    @staticmethod
    def for_backend(base_url: str, model: str = "", api: str = "chat") -> Policy:
        """Return the policy for the provider at `base_url`; `hoist` if unknown."""
        from .fitting.providers import get_provider_placement

        return Policy(get_provider_placement(base_url, model, api))


def as_policy(value: Policy | Placement) -> Policy:
    """Return `value` if it is a policy, or else the policy of that placement."""
    if isinstance(value, Policy):
        return value
    return _POLICY_BY_PLACEMENT[require_choice("policy", value, PLACEMENTS)]


def _resolve_features(repairs: Set[str], features: Set[str]) -> frozenset[str]:
    """Return the `features` of each of `repairs`, or its defaults if it has none."""
    resolved_features: set[str] = set()
    for name, choices in FEATURES_BY_REPAIR.items():
        if name in repairs:
            defaults = set(choices)
            if "unsupported-images" not in repairs:  # the model may read a PDF too
                defaults.discard("binary-files")
            resolved_features |= set(features).intersection(choices) or defaults
    return frozenset(resolved_features)


def _parse_names(
    field_name: str, noun: str, names: object, choices: tuple[str, ...]
) -> frozenset[str]:
    if not isinstance(names, Set | list | tuple):
        raise ConfigError(
            f"{field_name} must be a list of names, such as [{choices[0]!r}], "
            f"not {names!r}"
        )
    return frozenset(require_choice(noun, name, choices) for name in names)


_POLICY_BY_PLACEMENT = {name: Policy(name) for name in PLACEMENTS}
