"""The options of every entry point, and the frozen `Settings` that they resolve to."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from fnmatch import translate
from functools import lru_cache
from os import PathLike
from typing import NamedTuple, TypedDict

from .apis.routes import Routes
from .errors import require_choice
from .fitting.policy_config import PolicyConfig
from .policy import Placement, Policy, as_policy
from .report import Report


class Options(TypedDict, total=False):
    """The keyword arguments of every adapter. None means that an option is not set.

    Attributes:
        policy: A placement name, a `Policy`, or a function from model and API to a
            `Policy`.
        template: A chat template to fit the policy to: a file, a model directory, a
            Hugging Face id or Jinja text.
        models: Globs on the body's `model`, each with a placement name, a `Policy` or
            a table of policy keys. The first match overrides `policy`.
        upstream: The URL of the backend that a gateway forwards to, or model globs
            with a URL each. It is probed to find each model's policy. If the gateway
            renames a model, its entry is `{"url": URL, "model": BACKEND_NAME}`.
        upstream_api_key: The key for those probes, or a key for each of those globs.
        fit: False to send no probe and infer nothing from a model's name.
        dry_run: True to report each rewrite but forward the original request.
        paths: Path suffixes to add, each with its API, or to remove, with None.
        max_body_size: The limit in bytes for a body, as sent and as decompressed.
        on_rewrite: Called with a `Report` for each request that is rewritten.
    """

    policy: Policy | Placement | Callable[[str, str], Policy] | None
    template: str | PathLike[str] | None
    models: Mapping[str, Policy | Placement | Mapping[str, object]] | None
    upstream: str | Mapping[str, str | Mapping[str, str]] | None
    upstream_api_key: str | Mapping[str, str] | None
    fit: bool | None
    dry_run: bool | None
    paths: Mapping[str, str | None] | None
    max_body_size: int | None
    on_rewrite: Callable[[Report], object] | None


class ModelPolicy(NamedTuple):
    """One entry of the `models` option."""

    glob: str
    pattern: re.Pattern[str]
    policy_config: PolicyConfig


@dataclass(frozen=True, slots=True, kw_only=True)
class Settings:
    """The validated `Options`, merged with the environment and the config file."""

    policy: PolicyConfig | Callable[[str, str], Policy]
    models: tuple[ModelPolicy, ...]
    upstream: str | Mapping[str, str | Mapping[str, str]] | None = field(repr=False)
    upstream_api_key: str | Mapping[str, str] | None = field(repr=False)
    fit: bool
    dry_run: bool
    routes: Routes
    max_body_size: int
    on_rewrite: Callable[[Report], object] | None

    def get_policy_config(self, model: str, api: str) -> PolicyConfig:
        """Return what the operator configured for `model` on `api`."""
        for _, pattern, policy_config in self.models:
            if pattern.match(model):
                return policy_config
        if isinstance(self.policy, PolicyConfig):
            return self.policy
        return build_final_config(as_policy(self.policy(model, api)))

    def describe_final_policies(self) -> list[str]:
        """Return a log line for each policy that is used without probing."""
        configs = {f"models {glob!a}": config for glob, _, config in self.models}
        if isinstance(self.policy, PolicyConfig):
            configs["other models" if self.models else "every model"] = self.policy
        lines = []
        for scope, config in configs.items():
            if config.is_final:
                lines.append(f"Policy for {scope}: {config.policy} ({config.reason})")
        return lines


def load_settings(
    options: Options,
    flag_values: Mapping[str, object] | None = None,
    config_file: str = "",
    *,
    default_placement: Placement | None = None,
) -> Settings:
    """Merge `options` with the environment and the config file, and validate them.

    Args:
        options: They override the environment, which overrides the file.
        flag_values: The parsed command-line flags, by option name. They override the
            environment too.
        config_file: Overrides `DEVROLE_CONFIG`.
        default_placement: Used wherever no source sets a placement.

    Raises:
        ConfigError: An option is unknown or invalid.
    """
    from .config.sources import merge_sources  # It would double the import time.

    for name in options:
        require_choice("option", name, Options.__annotations__)
    values = merge_sources(options, flag_values or {}, config_file, default_placement)
    models = tuple(
        ModelPolicy(glob, compile_glob(glob), policy_config)
        for glob, policy_config in values.pop("models").items()
    )
    routes = Routes(values.pop("paths"))
    return Settings(models=models, routes=routes, **values)


def compile_glob(glob: str) -> re.Pattern[str]:
    """Compile `glob` into a case-sensitive pattern for whole model names."""
    return re.compile(translate(glob))


@lru_cache(maxsize=256)
def build_final_config(policy: Policy, reason: str = "as configured") -> PolicyConfig:
    """Return a configuration that applies `policy` without probing.

    Equal arguments give the same object, because the resolver caches by identity.
    """
    return PolicyConfig(policy, is_final=True, reason=reason)
