"""The implementation of `Policy.from_server`."""

from ..apis import DIALECTS
from ..errors import ConfigError, require_choice
from ..policy import PLACEMENTS, Placement, Policy
from .blocking import run_blocking
from .credentials import ProbeCredentials
from .http_client import create_upstream_backend, import_http_library, send_probe
from .probing import ProbeFailure, probe_model
from .providers import is_hosted_provider
from .resolver import get_root_url
from .senders import BlockingSender
from .servers.session import ProbeSession


def fit_to_server(
    base_url: str, model: str, api: str, api_key: str | None, placement: Placement
) -> Policy:
    """Probe the server at `base_url` for the policy that `model` needs on `api`.

    Raises:
        ConfigError: An argument is invalid, the server could not be probed, or no
            policy fits.
    """
    require_choice("api", api, DIALECTS)
    require_choice("placement", placement, PLACEMENTS)
    import_http_library()  # a sender would report a missing extra as a failed request
    sender = BlockingSender(send_probe)
    backend = create_upstream_backend(base_url, api_key, sender)
    if is_hosted_provider(backend.url):
        raise ConfigError(
            f"{backend.url} is a hosted provider, which has no render endpoint; "
            "use Policy.for_backend"
        )

    credentials = ProbeCredentials.from_backend(backend)
    session = ProbeSession(sender, get_root_url(backend.url), model, api, credentials)
    outcome = run_blocking(
        probe_model(session, placement, None, lambda fingerprint: None)
    )
    if isinstance(outcome, ProbeFailure):
        raise ConfigError(f"cannot probe {model!r} at {backend.url}: {outcome.reason}")
    if outcome.result.error:
        raise ConfigError(
            f"no policy fits {model!r} at {backend.url}: {outcome.result.error}"
        )
    return outcome.result.policy
