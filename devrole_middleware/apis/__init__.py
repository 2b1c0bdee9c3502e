"""One module for each API, with everything that the package knows about its format."""

from .base import Completion, Dialect, Json
from .chat import ChatDialect
from .messages import MessagesDialect
from .ollama import OllamaDialect
from .responses import ResponsesDialect

__all__ = ["DIALECTS", "Completion", "Dialect", "Json"]

DIALECTS: dict[str, Dialect] = {
    "chat": ChatDialect(),
    "responses": ResponsesDialect(),
    "messages": MessagesDialect(),
    "ollama": OllamaDialect(),
}
