"""Ollama's native chat API. Content is a string, and media are a message's `images`."""

from collections.abc import Sequence

from ..body.records import RawValue, declare_record, decode_blocks
from ..body.scanner import Scanner
from ..body.values import ABSENT, Fields, Value, is_non_empty, join_paragraphs
from ..conversation.content import (
    Media,
    MediaFields,
    Text,
    join_contents,
    to_readable_content,
)
from ..conversation.model import (
    INSTRUCTION_ROLES,
    Instruction,
    Message,
    Part,
    ToolResult,
)
from ..errors import RequestError
from .base import Completion, Json, decode_arguments, get_content_text
from .chat import CHAT_KIND_BY_ROLE, ChatBody, ChatDialect, ChatItem

_BODY_NAMES = "stream format keep_alive truncate logprobs top_logprobs"


@declare_record
class OllamaBody(ChatBody):
    options: RawValue = ABSENT
    think: RawValue = ABSENT
    shift: RawValue = ABSENT
    runner: RawValue = ABSENT


@declare_record
class OllamaItem(ChatItem):
    images: RawValue = ABSENT
    thinking: RawValue = ABSENT
    tool_name: RawValue = ABSENT


class OllamaDialect(ChatDialect):
    api = "ollama"
    endpoint = "/api/chat"
    routes = ("/api/chat",)
    scanner = Scanner(
        OllamaBody,
        OllamaItem,
        body_names=_BODY_NAMES,
        labels={"role": CHAT_KIND_BY_ROLE},
    )
    separate_fields = ("images",)
    supports_batches = False
    argument_types = (dict,)
    reasoning_fields = ("thinking", "reasoning_content", "reasoning")
    may_require_reasoning = False
    effort_paths = (("think",),)
    effort_levels = ("low", "medium", "high", "max")
    vendor = "OLLAMA"
    result_name_field = "tool_name"
    has_call_types = False

    def parse_instruction(
        self, message: Message, offset: int = 0
    ) -> Instruction | None:
        instruction = super().parse_instruction(message, offset)
        if instruction is None or not _is_ollama_message(message):
            return None
        instruction.texts = [Text(text.string) for text in instruction.texts]
        instruction.media = self.list_media_fields(message)
        return instruction

    def fold_texts(self, texts: list[Text]) -> Value:
        return join_paragraphs([text.string for text in texts])

    def accepts_note(self, turn: Part) -> bool:
        return _is_ollama_message(turn) and super().accepts_note(turn)

    def adopt_note_fields(self, result: ToolResult, fields: Fields) -> Fields | None:
        return None

    def list_media_fields(self, part: Part) -> list[Media]:
        images = part.record.images
        return [MediaFields({"images": images})] if is_non_empty(images) else []

    def replace_images(self, part: Part, placeholder: str) -> Sequence[Media]:
        images = self.list_media_fields(part)
        if images:
            part.update_fields(images=ABSENT)
            contents = [to_readable_content(part.content), placeholder]
            part.set_content(join_contents(contents, "text"))
        return images

    def from_chat(
        self, messages: list[Json], tools: list[Json], max_tokens: int
    ) -> Json:
        messages = [_from_chat_message(message) for message in messages]
        request = super().from_chat(messages, tools, max_tokens)
        del request["max_tokens"]
        return request | {"stream": False, "options": {"num_predict": max_tokens}}

    def parse_completion(self, response: Json) -> Completion:
        return Completion(
            response["message"]["content"],
            response["done"],
            response.get("prompt_eval_count") or 0,
        )

    def build_error_body(self, error: RequestError) -> Json:
        return {"error": str(error)}


def _is_ollama_message(part: Part) -> bool:
    """Many apps have their own /api/chat, whose messages hold `parts` or blocks."""
    if part.content is ABSENT:
        return part.get_fields().keys() <= {"images"}
    return not decode_blocks(part.content)


def _from_chat_message(message: Json) -> Json:
    message = dict(message)
    blocks = message.get("content")
    if isinstance(blocks, list):
        urls = [block["image_url"]["url"] for block in blocks if "image_url" in block]
        if urls:
            message["images"] = [url.partition(",")[2] for url in urls]
        # Other lists stay, because clients send them although Ollama rejects them.
        if urls or message["role"] in INSTRUCTION_ROLES:
            message["content"] = get_content_text(blocks)
    if message.get("reasoning_content"):
        message["thinking"] = message.pop("reasoning_content")
    if message.get("tool_calls"):
        message["tool_calls"] = [
            _from_chat_call(call) for call in message["tool_calls"]
        ]
    return message


def _from_chat_call(call: Json) -> Json:
    arguments = decode_arguments(call["function"]["arguments"])
    return call | {"function": call["function"] | {"arguments": arguments}}
