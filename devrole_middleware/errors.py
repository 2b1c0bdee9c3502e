"""The package's exceptions: for the operator at start-up, and for clients later."""

from collections.abc import Collection, Iterator
from contextlib import contextmanager


class ConfigError(ValueError):
    """An option, a config file or a template is invalid."""


class BodyParseError(Exception):
    """A body is not a JSON object. It is forwarded unchanged, for the app to reject."""


class RequestError(ValueError):
    """A request is rejected with `status`. The message never quotes the request."""

    def __init__(self, status: int, code: str, message: str) -> None:
        super().__init__(message)
        self.status = status
        self.code = code


class BodyTooLargeError(RequestError):
    def __init__(self, max_body_size: int) -> None:
        super().__init__(
            413,
            "request_too_large",
            f"The request body is over the limit of {max_body_size} bytes "
            "(max_body_size).",
        )


def require_choice[T: str](label: str, value: object, choices: Collection[T]) -> T:
    """Return `value` if it is in `choices`; `label` names it in the ConfigError."""
    for choice in choices:
        if choice == value:
            return choice
    raise ConfigError(f"unknown {label} {value!r}; choose from {', '.join(choices)}")


@contextmanager
def require_extra(extra: str) -> Iterator[None]:
    """Add the commands that install `extra` to a ModuleNotFoundError."""
    try:
        yield
    except ModuleNotFoundError as error:
        message = (
            f"{error.name} is missing. In a clone of devrole-middleware, run "
            f"pip install '.[{extra}]', uv tool install --force '.[{extra}]' "
            f"or pipx install --force '.[{extra}]'"
        )
        raise ModuleNotFoundError(message, name=error.name) from None
