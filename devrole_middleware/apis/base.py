"""The dialect interface, with the behaviour that most APIs share."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, NamedTuple

from msgspec import DecodeError, json

from ..body.records import (
    Block,
    Item,
    decode_blocks,
    get_other_fields,
    is_malformed,
    replace_other_fields,
)
from ..body.scanner import Scanner
from ..body.values import (
    ABSENT,
    Fields,
    Value,
    decode_fields,
    decode_list,
    decode_string,
    get_json_type,
    get_string,
    is_non_empty,
    is_null,
)
from ..conversation.content import (
    IMAGE_TYPES,
    Media,
    Text,
    fold_texts,
    is_appendable,
    is_readable,
    merge_fields,
    parse_content,
)
from ..conversation.exchanges import PAIRED_TYPES
from ..conversation.model import (
    ASSISTANT,
    EXEMPT,
    INSTRUCTION,
    NO_RECORD,
    OTHER,
    USER,
    Attachment,
    Instruction,
    Kind,
    Message,
    Part,
    RequestContext,
    ToolCall,
    ToolChange,
    ToolResult,
    UnparsedItems,
)
from ..errors import RequestError
from ..policy import EFFORT_LEVELS, Policy

type Json = dict[str, Any]

KIND_BY_ROLE: dict[object, Kind] = {
    "system": INSTRUCTION,
    "developer": INSTRUCTION,
    "user": USER,
    "assistant": ASSISTANT,
}
get_role_kind = KIND_BY_ROLE.get  # a method of an imported name is bound at each call

_DEFAULT_CONTEXT = RequestContext()
# Beside these blocks in a tool result, templates drop text and Anthropic rejects it.
_EXCLUSIVE_TYPES = frozenset({"tool_reference", "search_result"})


class Completion(NamedTuple):
    text: str
    is_complete: bool
    prompt_tokens: int  # 0 if the response reports no usage


class Dialect(ABC):
    """The format of one API. It holds no state.

    Attributes:
        routes: The path suffixes whose bodies are rewritten.
        items_field: The request field that holds the conversation.
        system_field: The request field that holds the system prompt, if there is one.
        has_system_blocks: `system_field` may be a list of blocks.
        separate_fields: The fields of an instruction that the dialect reads itself.
        supports_batches: `items_field` may hold a list of conversations.
        input_text_type, output_text_type: The `type` of the client's text blocks, and
            of the assistant's.
        argument_types: The JSON types of a call's arguments, the standard one first. A
            string holds an encoded object.
        schema_field: The field of a tool that holds the schema of its parameters.
        reasoning_fields: A message's fields for reasoning, the usual one first.
        may_require_reasoning: Backends differ in which of those fields they require.
        effort_paths: The request fields for reasoning effort, the standard one first.
        vendor: The prefix of the vendor's key variable, as in OPENAI_API_KEY.
    """

    api: ClassVar[str]
    endpoint: ClassVar[str]
    routes: ClassVar[tuple[str, ...]]
    scanner: ClassVar[Scanner]
    items_field: ClassVar[str] = "messages"
    system_field: ClassVar[str] = ""
    has_system_blocks: ClassVar[bool] = True
    separate_fields: ClassVar[tuple[str, ...]] = ()
    has_developer_role: ClassVar[bool] = True
    supports_batches: ClassVar[bool] = False
    supports_websocket: ClassVar[bool] = False
    input_text_type: ClassVar[str] = "text"
    output_text_type: ClassVar[str] = "text"
    argument_types: ClassVar[tuple[type, ...]] = (dict,)
    schema_field: ClassVar[str] = "parameters"
    reasoning_fields: ClassVar[tuple[str, ...]] = ()
    may_require_reasoning: ClassVar[bool] = False
    effort_paths: ClassVar[tuple[tuple[str, ...], ...]]
    effort_levels: ClassVar[tuple[str, ...]] = EFFORT_LEVELS
    vendor: ClassVar[str] = "OPENAI"

    # The request

    def is_request(self, frame: Any) -> bool:
        """Return whether the WebSocket `frame` asks for a response."""
        return False

    def get_items(self, body: Any) -> list[Any] | None:
        """Return the conversation or the batch in `body`; None if it has neither."""
        items = getattr(body, self.items_field)
        return items if type(items) is list else None

    def is_batch(self, body: Any) -> bool:
        items = self.get_items(body)
        return bool(items and type(items[0]) is list)

    def get_context(self, body: Any, policy: Policy, is_frame: bool) -> RequestContext:
        return _DEFAULT_CONTEXT

    def get_system_prompt(self, body: Any) -> Value:
        """Return the value of `system_field`, or ABSENT."""
        return getattr(body, self.system_field) if self.system_field else ABSENT

    def set_system_prompt(self, body: Any, content: Value) -> None:
        setattr(body, self.system_field, content)

    def extend_system_prompt(self, body: Any, texts: list[Text]) -> None:
        """Append `texts` to `system_field`."""
        raise NotImplementedError

    def cancel_prefill(self, body: Any) -> bool:
        """Stop `body` from continuing its last turn; False if that is impossible."""
        return True

    # Parsing and writing

    def get_kind(self, item: Any) -> Kind:
        """Return the kind of `item` by its labels. A user message may hold results."""
        return KIND_BY_ROLE.get(item.role, OTHER)

    @abstractmethod
    def parse_items(self, items: list[Any], start: int, end: int) -> list[Part]:
        """Return the parts of `items[start:end]`."""

    def write_parts(self, parts: list[Part]) -> list[Any]:
        """Return the items of `parts`. An unchanged part is written as it was sent."""
        items = []
        for part in parts:
            if not part.is_changed:
                items.append(part.record)
            elif type(part) is UnparsedItems:
                items += part.content
            else:
                items.append(self.write_part(part))
        return items

    @abstractmethod
    def write_part(self, part: Part) -> Any:
        """Return the item of a `part` that has changed."""

    # Instructions

    def parse_instruction(
        self, message: Message, offset: int = 0
    ) -> Instruction | None:
        """Parse a system or developer `message` at `offset`; None if it is exempt."""
        texts, media = parse_content(message.content)
        if (media or not texts) and self.is_exempt(message, media):
            return None
        fields = get_other_fields(message.record)
        if fields:
            if is_non_empty(fields.get("tools")):
                return None
            cache_control = fields.pop("cache_control", None)
            if is_non_empty(cache_control):
                _move_cache_control(cache_control, texts, media)
        return Instruction(message, texts, media, fields, offset)

    def is_exempt(self, message: Message, media: list[Block]) -> bool:
        """Return whether an instruction with `media`, or with no text, is exempt."""
        if message.content is ABSENT:  # its text may be in an unknown field
            known_names = ("name", "cache_control", *self.separate_fields)
            return any(name not in known_names for name in message.get_fields())
        return not is_readable(message.content)

    def find_expired(self, items: list[Any]) -> set[int]:
        """Return the indexes of the instructions that the model must not see now."""
        return set()

    def merge_settings(self, body: Any, instructions: list[Instruction]) -> None:
        """Move the settings that `instructions` carry into `body`."""
        return

    def fold_texts(self, texts: list[Text]) -> Value:
        """Return the content of a system message that has `texts`."""
        return fold_texts(texts, self.input_text_type)

    # Content

    def accepts_note(self, turn: Part) -> bool:
        """Return whether text may be added to `turn`."""
        if turn.kind is USER:
            return is_appendable(turn.content)
        if type(turn) is not ToolResult or not turn.accepts_text:
            return False
        if get_string(turn.content) is not None:
            return True
        return is_appendable(turn.content) and not any(
            block.type in _EXCLUSIVE_TYPES for block in decode_blocks(turn.content)
        )

    def adopt_note_fields(self, result: ToolResult, fields: Fields) -> Fields | None:
        """Prepare `result` for a note whose block has `fields`.

        Returns:
            The fields that stay on the block; None if `result` cannot hold blocks.
        """
        return fields if result.tool_type in PAIRED_TYPES else None

    def requires_blocks(self, message: Message) -> bool:
        """Return whether content of `message` that is a list must stay one."""
        return False

    def get_text_type(self, part: Part) -> str:
        """Return the `type` of a text block in `part`."""
        return self.output_text_type if part.kind is ASSISTANT else self.input_text_type

    def list_media_fields(self, part: Part) -> list[Media]:
        """Return the media that `part` has outside its content."""
        return []

    def replace_images(self, part: Part, placeholder: str) -> Sequence[Media]:
        """Replace each image of `part` with the text `placeholder`, and return them."""
        blocks = decode_blocks(part.content)
        images = [block for block in blocks if block.type in IMAGE_TYPES]
        if images:
            text = Block(self.get_text_type(part), placeholder)
            part.set_content(
                [text if block.type in IMAGE_TYPES else block for block in blocks]
            )
        return images

    def parse_attachment(self, block: Block) -> Attachment | None:
        """Return None unless `block` is an attachment."""
        return None

    # Tools

    def list_functions(self, tool: Any) -> list[Json]:
        """List the objects in the decoded `tool` that each define a function."""
        if not isinstance(tool, dict) or self.is_hosted_tool(tool):
            return []
        return [tool] if "name" in tool else []

    def get_tool_name(self, tool: Value) -> str:
        """Return the name by which the model calls `tool`, or an empty string."""
        return decode_string(decode_fields(tool).get("name"))

    def is_hosted_tool(self, tool: Value) -> bool:
        """Return whether a provider defines `tool`, so that it has no schema."""
        tool_type = decode_string(decode_fields(tool).get("type"))
        return tool_type not in ("", "function", "custom", "namespace")

    def get_chosen_name(self, body: Any) -> str:
        """Return the name of the tool that the model must call, or an empty string."""
        return self.get_tool_name(body.tool_choice)

    def require_tool_call(self, body: Any) -> None:
        """Make the model call any one of the tools of `body`."""
        body.tool_choice = "required"

    def build_tool_choice(self, name: str) -> Json:
        """Return the top-level fields that make the model call the function `name`."""
        return {"tool_choice": {"type": "function", "name": name}}

    def extract_tool_changes(self, message: Message) -> list[ToolChange] | None:
        """Remove the changes that `message` declares; None if it declares none."""
        fields = message.get_fields()
        tools = fields.pop("tools", ABSENT)
        if get_json_type(tools) is not list or not is_non_empty(tools):
            return None
        message.set_fields(fields)
        return [
            ToolChange(self.get_tool_name(tool), tool) for tool in decode_list(tools)
        ]

    def convert_hosted_calls(self, parts: list[Part], is_continuation: bool) -> bool:
        """Make texts, or function calls, of the calls of hosted tools in `parts`."""
        return False

    # Defects that only some formats can have. A result of True means a change.

    def remove_invalid_fields(self, parts: list[Part]) -> bool:
        """Remove the null or empty fields of `parts` that servers cannot read."""
        return False

    def add_item_types(self, parts: list[Part]) -> bool:
        """Give each message of `parts` its optional `type`."""
        return False

    def complete_reasoning(self, reasoning: Part) -> bool:
        """Fill the content of a `reasoning` item from its summary."""
        return False

    def remove_encrypted_content(self, reasoning: Part) -> bool:
        """Remove from a `reasoning` item what only its provider can decrypt."""
        return False

    def get_legacy_call(self, message: Message) -> ToolCall | None:
        """Return the call that `message` has in a deprecated field, if any."""
        return None

    def convert_function_messages(
        self, parts: list[Part], derive_id: Callable[[int], str]
    ) -> bool:
        """Make a call of each legacy call in `parts`, and a result of its answer.

        Args:
            derive_id: Returns the id of a call, given how many precede it.
        """
        return False

    # Whole requests and responses, as decoded JSON

    @abstractmethod
    def from_chat(
        self, messages: list[Json], tools: list[Json], max_tokens: int
    ) -> Json:
        """Build a request with no `model` from chat `messages` and `tools`.

        A defect of `messages`, such as malformed arguments, is kept if the API can
        express it. So is a block or an item that is already in the API's own format.
        """

    def to_chat(self, request: Json) -> tuple[list[Json], list[Json]]:
        """Approximate the messages and tools that a template gets for `request`."""
        items = self.get_items(self.scanner.read_fields(request)) or []
        messages: list[Json] = []
        if request.get(self.system_field):
            messages.append(
                {
                    "role": "system",
                    "content": _to_chat_content(request[self.system_field]),
                }
            )
        for part in self.parse_items(items, 0, len(items)):
            content = _to_chat_content(part.content)
            if isinstance(part, ToolResult):
                call_id = _to_optional(part.call_id)
                messages.append(
                    {"role": "tool", "tool_call_id": call_id, "content": content}
                )
            elif isinstance(part, Message) and part.role and part.kind is not EXEMPT:
                if content != [] or part.calls:  # else it had only reasoning
                    messages.append({"role": part.role, "content": content})
            elif part.calls and not (messages and "tool_calls" in messages[-1]):
                messages.append({"role": "assistant", "content": ""})
            for call in part.calls:
                arguments = _to_optional(call.arguments)
                if call.tool_type == "custom":
                    arguments = {"input": arguments}
                chat_call = build_chat_call(
                    _to_optional(call.id), _to_optional(call.name), arguments
                )
                messages[-1].setdefault("tool_calls", []).append(chat_call)
        return messages, to_chat_tools(request.get("tools") or [], self.schema_field)

    @abstractmethod
    def parse_completion(self, response: Json) -> Completion:
        """Extract the text and the usage from a non-streamed `response`.

        Raises LookupError, TypeError or AttributeError for another API's format.
        """

    def build_effort_fields(self, level: str) -> Json:
        """Return the top-level fields that request the reasoning effort `level`."""
        field, *path = self.effort_paths[0]
        return {field: {path[0]: level} if path else level}

    def get_effort_level(self, request: Json) -> str:
        """Return the reasoning effort level of `request`, or an empty string."""
        for field, *path in self.effort_paths:
            value = request.get(field)
            level = decode_string(decode_fields(value).get(path[0]) if path else value)
            if level:
                return level
        return ""

    def build_auth_headers(self, api_key: str) -> dict[str, str]:
        return {"authorization": f"Bearer {api_key}"} if api_key else {}

    def build_error_body(self, error: RequestError) -> Json:
        error_type = "invalid_request_error" if error.status < 500 else "server_error"
        return {
            "error": {
                "message": str(error),
                "type": error_type,
                "param": None,
                "code": error.code,
            }
        }

    def list_advice(self, body: Any, policy: Policy) -> list[str]:
        """List remedies for known causes of rejection that no policy removes."""
        return []


def update_record(record: Any, **values: Value) -> Any:
    """Return a copy of `record` with `values`.

    A null value is skipped: it comes from `record`, unless a repair has removed it.
    """
    changes = {name: value for name, value in values.items() if not is_null(value)}
    return record.__replace__(**changes)


def write_message(message: Message, content: Value) -> Any:
    """Return the item that has `content`, and the role and the fields of `message`."""
    if message.record is NO_RECORD:
        return Item(message.role, content)
    return message.record.__replace__(role=message.role, content=content)


def _move_cache_control(value: Value, texts: list[Text], media: list[Block]) -> None:
    """Attach a message's own `cache_control` to its last block."""
    breakpoint_fields: Fields = {"cache_control": value}
    if media and not is_malformed(media[-1]):
        fields = merge_fields([get_other_fields(media[-1]), breakpoint_fields])
        media[-1] = replace_other_fields(media[-1], fields)
    elif texts:
        texts[-1].fields = merge_fields([texts[-1].fields, breakpoint_fields])


def _to_optional(value: Value) -> Value:
    return None if value is ABSENT else value


def _to_chat_content(content: Value) -> Value:
    """Convert decoded `content`, less its reasoning. Any other block is an image."""
    if not isinstance(content, list):
        return _to_optional(content)
    chat_blocks = []
    for block in decode_blocks(content):
        if block.text is not ABSENT:
            chat_blocks.append({"type": "text", "text": block.text})
        elif "thinking" not in (block.type or ""):
            chat_blocks.append({"type": "image"})
    return chat_blocks


def get_content_text(content: Any) -> str:
    """Return the text of decoded `content`, a string or a list of blocks."""
    if isinstance(content, str):
        return content
    return "".join(block.get("text", "") for block in content or ())


def decode_arguments(arguments: Any) -> Any:
    """Decode a call's `arguments`. A string that is not JSON is returned as it is."""
    try:
        return json.decode(arguments) if isinstance(arguments, str) else arguments
    except DecodeError:
        return arguments


def copy_field(source: Json, name: str, new_name: str) -> Json:
    """Return `{new_name: source[name]}`, or an empty dict if there is no such field."""
    return {new_name: source[name]} if name in source else {}


def build_chat_call(call_id: Any, name: Any, arguments: Any) -> Json:
    function = {"name": name, "arguments": arguments}
    return {"id": call_id, "type": "function", "function": function}


def to_chat_tools(tools: list[Json], schema_field: str) -> list[Json]:
    """Convert the named `tools`, whose parameter schema is in `schema_field`."""
    functions = [
        {
            "name": tool["name"],
            "description": tool.get("description", ""),
            "parameters": tool.get(schema_field) or {},
            **copy_field(tool, "defer_loading", "defer_loading"),
        }
        for tool in tools
        if "name" in tool
    ]
    return [{"type": "function", "function": function} for function in functions]
