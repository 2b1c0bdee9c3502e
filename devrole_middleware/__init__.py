"""Make developer messages and late instructions work with any chat template."""

# Python 3.15 imports these at their first use. Most programs need none of them.
__lazy_modules__ = [
    "devrole_middleware.adapters.bridge",
    "devrole_middleware.adapters.rewrite",
    "devrole_middleware.adapters.wsgi",
]

from typing import TYPE_CHECKING, Any

from .adapters.asgi import DevRoleMiddleware
from .adapters.bridge import wsgi_to_asgi
from .adapters.rewrite import rewrite
from .adapters.wsgi import DevRoleWSGIMiddleware
from .errors import ConfigError
from .policy import Policy
from .report import Move, Report
from .settings import Options

__all__ = [
    "ConfigError",
    "DevRoleMiddleware",
    "DevRoleTransport",
    "DevRoleWSGIMiddleware",
    "Move",
    "Options",
    "Policy",
    "Report",
    "rewrite",
    "wsgi_to_asgi",
]

if TYPE_CHECKING:
    from .adapters.transport import DevRoleTransport
else:

    def __getattr__(name: str) -> Any:
        """Import the transport at its first use: it loads asyncio and the learner."""
        if name != "DevRoleTransport":
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        from .adapters.transport import DevRoleTransport

        return DevRoleTransport

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})
