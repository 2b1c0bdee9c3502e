"""Adapts a resolved policy to the LiteLLM deployment and request that it is for."""

from msgspec import json

from ..apis import DIALECTS, Json
from ..errors import BodyParseError
from ..fitting.backend import Sender
from ..fitting.credentials import get_load_options
from ..fitting.overflow import hoist_on_overflow
from ..fitting.resolution import PolicySource, Resolution
from ..policy import Policy
from ..request import parse_request, rewrite_request
from .litellm_deployments import Deployment, ProviderRequest


def select_deployment_policy(deployment: Deployment, resolution: Resolution) -> Policy:
    """Return the policy of `resolution`, or `off` if LiteLLM's conversion suffices."""
    # `anthropic/claude-...` at another URL is a relay, unless it renders prompts.
    is_claude_relay = (
        deployment.provider == "anthropic"
        and deployment.has_vendor_model_name()
        and resolution.source is PolicySource.URL
    )
    if is_claude_relay or deployment.is_converted_by_litellm():
        return resolution.policy_config.apply_to_default(Policy("off"))
    return resolution.policy


async def select_request_policy(
    request: ProviderRequest,
    resolution: Resolution,
    load_options: Json | None,
    sender: Sender,
) -> Policy:
    """Return the deployment's policy, but hoist if Ollama would drop a note."""
    deployment, dialect, body = request
    policy = select_deployment_policy(deployment, resolution)
    if not (resolution.server and resolution.server.drops_old_turns):
        return policy
    names = body.keys() & dialect.scanner.inspected_fields
    try:
        # `dict` converts the pydantic messages that callers replay from responses.
        data = json.encode({name: body[name] for name in names}, enc_hook=dict)
        result = rewrite_request(parse_request(data, dialect), policy)
    except TypeError, ValueError, BodyParseError:
        return policy
    backend = deployment.create_backend(sender)
    if result is None or backend is None:
        return policy
    _, resolution = await hoist_on_overflow(
        result, resolution, backend, load_options=load_options
    )
    return resolution.policy


def select_load_options(api: str, options: Json | None) -> Json | None:
    """Select from `options` those that decide how Ollama loads the model."""
    if api != "ollama":
        return None
    numbers = {
        name: value for name, value in (options or {}).items() if isinstance(value, int)
    }
    request = parse_request(json.encode({"options": numbers}), DIALECTS[api])
    return get_load_options(request)
