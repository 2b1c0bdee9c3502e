"""The arguments and variables that connect each coding agent to the proxy."""

import json
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec

from ..errors import ConfigError
from .models import Model

# Agents save this name in their sessions, so changing it breaks resuming them.
_PROVIDER_NAME = "devrole"
_API_KEY_VARIABLE = "DEVROLE_PROXY_KEY"

_CLAUDE_MODEL_VARIABLES = (
    "ANTHROPIC_MODEL",
    "ANTHROPIC_DEFAULT_FABLE_MODEL",
    "ANTHROPIC_DEFAULT_HAIKU_MODEL",
    "ANTHROPIC_DEFAULT_OPUS_MODEL",
    "ANTHROPIC_DEFAULT_SONNET_MODEL",
    "ANTHROPIC_SMALL_FAST_MODEL",
    "CLAUDE_CODE_SUBAGENT_MODEL",
)
# Each of these sends another provider's credentials, or bypasses the base URL.
_CLAUDE_CLEARED_VARIABLES = (
    "ANTHROPIC_API_KEY",
    "ANTHROPIC_CUSTOM_HEADERS",
    "ANTHROPIC_UNIX_SOCKET",
    "CLAUDE_CODE_USE_ANTHROPIC_AWS",
    "CLAUDE_CODE_USE_ANTHROPIC_GOOGLE_CLOUD",
    "CLAUDE_CODE_USE_BEDROCK",
    "CLAUDE_CODE_USE_FOUNDRY",
    "CLAUDE_CODE_USE_MANTLE",
    "CLAUDE_CODE_USE_VERTEX",
)

_CLAUDE_TOOL_SEARCH_VARIABLE = "ENABLE_TOOL_SEARCH"
# Loads every tool at the start, unless the deferred ones exceed 25% of the context.
_CLAUDE_TOOL_SEARCH = "auto:25"

_PI_EXTENSION_PATH = Path(__file__).with_name("pi_provider.js")
# The defaults of models.json, which pi does not apply to an extension's models.
_PI_CONTEXT_SIZE = 128_000
_PI_MAX_OUTPUT_TOKENS = 16_384

_OPENCODE_CONFIG_VARIABLE = "OPENCODE_CONFIG_CONTENT"
# A model that is set for one of these takes precedence over the top-level model.
_OPENCODE_BUILT_IN_AGENTS = (
    "build",
    "compaction",
    "explore",
    "general",
    "plan",
    "summary",
    "title",
)


@dataclass(frozen=True)
class Endpoint:
    """The proxy as an agent sees it. `base_url` does not end in `/v1`."""

    base_url: str
    api_key: str
    model: Model


class PrivateArgument(str):
    """An argument that other users must not see in the process list.

    The launcher writes it to a private temporary file, and passes that file's path.
    """


@dataclass(frozen=True)
class AgentCommand:
    """An agent's arguments, and the variables to add to its environment."""

    arguments: Sequence[str]
    environment: Mapping[str, str]


@dataclass(frozen=True)
class Agent:
    """A coding agent that `devrole launch` can run.

    Attributes:
        name: The name of its executable.
        npm_package: The package that installs it.
        api: The API of its requests.
        build_command: Returns the command for an endpoint and the user's arguments.
            It must not write to any file.
        uses_hosted_search: Its web search tool must be run by the upstream.
    """

    name: str
    npm_package: str
    api: str
    build_command: Callable[[Endpoint, Sequence[str]], AgentCommand]
    uses_hosted_search: bool = False


class _ClaudePermissions(msgspec.Struct):
    deny: list[str] = []


class _ClaudeSettings(msgspec.Struct):
    permissions: _ClaudePermissions = msgspec.field(default_factory=_ClaudePermissions)


class _CodexMcpServer(msgspec.Struct):
    enabled: bool = True


class _CodexConfig(msgspec.Struct):
    mcp_servers: dict[str, _CodexMcpServer] = {}


def list_codex_mcp_servers() -> list[str]:
    """Return the names of the enabled MCP servers in the user's config.toml."""
    directory = os.environ.get("CODEX_HOME") or os.path.expanduser("~/.codex")
    try:
        data = Path(directory, "config.toml").read_bytes()
        config = msgspec.toml.decode(data, type=_CodexConfig)
    except OSError, UnicodeError, msgspec.DecodeError:  # Codex reports an invalid file.
        return []
    return [name for name, server in config.mcp_servers.items() if server.enabled]


def _build_codex_command(endpoint: Endpoint, arguments: Sequence[str]) -> AgentCommand:
    """Configure Codex with `-c` flags, which override config.toml and its profiles."""
    provider = f"model_providers.{_PROVIDER_NAME}"
    overrides = {
        "model": endpoint.model.name,
        "review_model": endpoint.model.name,
        "model_context_window": endpoint.model.context_size,
        "model_provider": _PROVIDER_NAME,
        f"{provider}.name": _PROVIDER_NAME,
        f"{provider}.base_url": f"{endpoint.base_url}/v1",
        f"{provider}.wire_api": "responses",
        f"{provider}.env_key": _API_KEY_VARIABLE,
    }
    # The user's own `-c web_search` overrides this value, but `--search` does not.
    if not endpoint.model.supports_web_search and "--search" not in arguments:
        overrides["web_search"] = "disabled"
    flags = []
    for key, value in overrides.items():
        if value is not None:
            # A JSON string is a TOML string, provided that it has no surrogate escapes.
            flags += ["-c", f"{key}={json.dumps(value, ensure_ascii=False)}"]
    return AgentCommand([*flags, *arguments], {_API_KEY_VARIABLE: endpoint.api_key})


def _build_claude_command(endpoint: Endpoint, arguments: Sequence[str]) -> AgentCommand:
    """Configure Claude Code with variables, and repeat them in `--settings`.

    The `env` table of a user's or project's settings.json overrides the process
    environment. `--settings` ranks above those files, and below managed settings.
    """
    model = endpoint.model
    environment = {
        "ANTHROPIC_BASE_URL": endpoint.base_url,
        # ANTHROPIC_API_KEY would need the user's approval, which is saved to a file.
        "ANTHROPIC_AUTH_TOKEN": endpoint.api_key,
        # A "[1m]" suffix would override the context size, and Claude Code would add
        # that suffix to the model in the user's settings.json.
        "CLAUDE_CODE_DISABLE_1M_CONTEXT": "1",
        **dict.fromkeys(_CLAUDE_MODEL_VARIABLES, model.name),
        **dict.fromkeys(_CLAUDE_CLEARED_VARIABLES, ""),
    }
    if model.context_size:
        environment["CLAUDE_CODE_MAX_CONTEXT_TOKENS"] = str(model.context_size)
        environment["CLAUDE_CODE_MAX_OUTPUT_TOKENS"] = str(model.max_output_tokens)

    user_settings, other_arguments = _extract_claude_settings(arguments)
    settings = _merge_objects(
        _parse_json_object(user_settings, "--settings"),
        {"apiKeyHelper": "", "env": environment},
    )
    if not model.supports_web_search:
        # Claude Code would present the model's own words as search results.
        denied_tools = [*_get_denied_tools(settings), "WebSearch"]
        settings = _merge_objects(settings, {"permissions": {"deny": denied_tools}})
    # The variable is not in `settings`, so that one in a settings.json overrides it.
    if model.should_preload_tools and _CLAUDE_TOOL_SEARCH_VARIABLE not in os.environ:
        environment = environment | {_CLAUDE_TOOL_SEARCH_VARIABLE: _CLAUDE_TOOL_SEARCH}
    settings_argument = PrivateArgument(json.dumps(settings, ensure_ascii=False))
    return AgentCommand(
        ["--settings", settings_argument, *other_arguments], environment
    )


def _get_denied_tools(settings: Mapping[str, Any]) -> list[str]:
    """Return `permissions.deny` from the user's `settings` for Claude Code."""
    try:
        return msgspec.convert(settings, _ClaudeSettings).permissions.deny
    except msgspec.ValidationError as error:
        raise ConfigError(f"--settings is invalid: {error}") from None


def _extract_claude_settings(arguments: Sequence[str]) -> tuple[str, list[str]]:
    """Return the JSON of the user's own `--settings`, and the other `arguments`.

    Claude Code reads only the last `--settings`, so the two must be merged.
    """
    value = "{}"
    other_arguments = []
    iterator = iter(arguments)
    for argument in iterator:
        if argument == "--":
            other_arguments += [argument, *iterator]
        elif argument == "--settings":
            value = next(iterator, "")
        elif argument.startswith("--settings="):
            value = argument.removeprefix("--settings=")
        else:
            other_arguments.append(argument)
    if value.lstrip().startswith("{"):
        return value, other_arguments
    try:
        return Path(value).read_text(encoding="utf-8-sig"), other_arguments
    except (OSError, UnicodeDecodeError) as error:
        raise ConfigError(f"cannot read --settings {value!r}: {error}") from None


def _build_pi_command(endpoint: Endpoint, arguments: Sequence[str]) -> AgentCommand:
    """Configure pi with an extension, since its only other source is models.json."""
    model = endpoint.model
    provider = {
        "name": _PROVIDER_NAME,
        "baseUrl": f"{endpoint.base_url}/v1",
        "apiKey": f"${_API_KEY_VARIABLE}",
        "api": "openai-completions",
        "models": [
            {
                "id": model.name,
                "name": model.name,
                "reasoning": False,
                "input": ["text", "image"] if model.supports_images else ["text"],
                "cost": {"input": 0, "output": 0, "cacheRead": 0, "cacheWrite": 0},
                "contextWindow": model.context_size or _PI_CONTEXT_SIZE,
                "maxTokens": model.max_output_tokens or _PI_MAX_OUTPUT_TOKENS,
            }
        ],
    }
    flags = ["--extension", str(_PI_EXTENSION_PATH)]
    flags += ["--provider", _PROVIDER_NAME, "--model", model.name]
    environment = {
        _API_KEY_VARIABLE: endpoint.api_key,
        "DEVROLE_PI_PROVIDER": json.dumps(provider),
    }
    return AgentCommand([*flags, *arguments], environment)


def _build_opencode_command(
    endpoint: Endpoint, arguments: Sequence[str]
) -> AgentCommand:
    """Configure opencode with JSON in a variable, which overrides its config files."""
    model = endpoint.model
    if "{" in model.name:  # opencode expands {env:NAME} and {file:PATH} in its config.
        raise ConfigError(f"opencode cannot use a model name with '{{': {model.name!r}")
    model_config: dict[str, Any] = {}
    if model.context_size:
        model_config["limit"] = {
            "context": model.context_size,
            "output": model.max_output_tokens,
        }
    if model.supports_images:
        model_config["modalities"] = {"input": ["text", "image"], "output": ["text"]}

    model_id = f"{_PROVIDER_NAME}/{model.name}"
    overrides = {
        "model": model_id,
        "small_model": model_id,
        "agent": {name: {"model": model_id} for name in _OPENCODE_BUILT_IN_AGENTS},
        # Otherwise a resumed session would return to the provider that it last used.
        "enabled_providers": [_PROVIDER_NAME],
        "provider": {
            _PROVIDER_NAME: {
                "npm": "@ai-sdk/openai-compatible",
                "options": {
                    "baseURL": f"{endpoint.base_url}/v1",
                    "apiKey": f"{{env:{_API_KEY_VARIABLE}}}",
                },
                "models": {model.name: model_config},
            }
        },
    }
    user_config = _parse_json_object(
        os.environ.get(_OPENCODE_CONFIG_VARIABLE, ""), _OPENCODE_CONFIG_VARIABLE
    )
    config = _merge_objects(user_config, overrides)
    environment = {
        _API_KEY_VARIABLE: endpoint.api_key,
        _OPENCODE_CONFIG_VARIABLE: json.dumps(config, ensure_ascii=False),
    }
    return AgentCommand(arguments, environment)


def _parse_json_object(text: str, source: str) -> dict[str, Any]:
    """Parse the user's `text`, which may be blank. `source` names it in the error."""
    try:
        return msgspec.json.decode(text.strip() or "{}", type=dict[str, Any])
    except (msgspec.DecodeError, UnicodeError) as error:
        raise ConfigError(f"{source} must be a JSON object: {error}") from None


def _merge_objects(
    base: Mapping[str, Any], overrides: Mapping[str, Any]
) -> dict[str, Any]:
    """Return `base` with `overrides` applied, recursively in nested objects."""
    merged = dict(base)
    for key, value in overrides.items():
        if isinstance(value, dict) and isinstance(base.get(key), dict):
            merged[key] = _merge_objects(base[key], value)
        else:
            merged[key] = value
    return merged


_AGENT_LIST = (
    Agent(
        "codex",
        "@openai/codex",
        "responses",
        _build_codex_command,
        uses_hosted_search=True,
    ),
    Agent(
        "claude",
        "@anthropic-ai/claude-code",
        "messages",
        _build_claude_command,
        uses_hosted_search=True,
    ),
    Agent("pi", "@earendil-works/pi-coding-agent", "chat", _build_pi_command),
    Agent("opencode", "opencode-ai", "chat", _build_opencode_command),
)
AGENTS = {agent.name: agent for agent in _AGENT_LIST}
