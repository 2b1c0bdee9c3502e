"""Maps a model to the backend that a gateway names with the `upstream` option."""

from collections.abc import Callable, Mapping
from copy import replace

from ..fitting.backend import Backend, Sender
from ..fitting.http_client import create_upstream_backend, import_http_library
from ..settings import Settings, compile_glob


def create_backend_selector(
    settings: Settings, sender: Sender
) -> Callable[[str], Backend | None]:
    """Return a function from a model name to its backend, or None if it has none.

    Each backend carries the operator's key. Clients' headers never reach it.

    Raises:
        ConfigError: A URL or a key is invalid.
    """
    if settings.fit:
        import_http_library()  # a missing extra must stop start-up
    upstream = settings.upstream or {}
    api_keys = settings.upstream_api_key
    entry_by_glob = upstream if isinstance(upstream, Mapping) else {"*": upstream}
    backends = []
    for glob, entry in entry_by_glob.items():
        fields = {"url": entry} if isinstance(entry, str) else entry
        api_key = api_keys.get(glob) if isinstance(api_keys, Mapping) else api_keys
        backend = replace(
            create_upstream_backend(fields["url"], api_key, sender),
            model=fields.get("model", ""),
            expects_render_endpoint=True,
        )
        backends.append((compile_glob(glob), backend))

    def select_backend(model: str) -> Backend | None:
        for pattern, backend in backends:
            if pattern.match(model):
                return backend
        return None

    return select_backend
