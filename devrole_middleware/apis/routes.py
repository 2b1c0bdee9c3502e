"""Maps a request's path to its API."""

from collections.abc import Mapping
from functools import lru_cache

from ..errors import ConfigError, require_choice
from . import DIALECTS, Dialect

_OPTIONAL_ENDINGS = ("/render/", "/render", "/", "")


class Routes:
    """Matches a path by its suffix, with or without `/render` and a trailing slash.

    Args:
        paths: Suffixes to add, each with its API, or to remove, with None.
    """

    def __init__(self, paths: Mapping[str, str | None]) -> None:
        if not isinstance(paths, Mapping):
            apis = ", ".join(DIALECTS)
            raise ConfigError(f"paths must map a path to an API ({apis}) or to None")
        dialect_by_path: dict[str, Dialect | None] = {
            route: dialect for dialect in DIALECTS.values() for route in dialect.routes
        }
        for path, api in paths.items():
            if not isinstance(path, str) or not path.strip("/"):
                raise ConfigError(
                    f"paths: {path!r} is not the end of a path, such as '/my/chat'"
                )
            if api is not None:
                require_choice(f"API for {path!r}:", api, (*DIALECTS, "off"))
            dialect_by_path["/" + path.strip("/")] = DIALECTS.get(api or "off")
        self._dialect_by_suffix = {
            path + ending: dialect
            for ending in _OPTIONAL_ENDINGS
            for path, dialect in dialect_by_path.items()
        }
        self._suffixes = sorted(self._dialect_by_suffix, key=len, reverse=True)

    @lru_cache  # noqa: B019 (an instance is small, and lives as long as its app)
    def match(self, path: str) -> Dialect | None:
        """Return the dialect of the longest suffix that matches `path`."""
        for suffix in self._suffixes:
            if path.endswith(suffix):
                return self._dialect_by_suffix[suffix]
        return None
