"""The repairs of images: `result-images` and `unsupported-images`."""

from typing import Any

from ..builders import ListPatch, MessageBuilder
from ..content import join_contents
from ..dialects.ollama import get_images
from ..records import ABSENT, Block, build_block, decode_blocks
from .base import RepairResult
from .raw_values import encode_raw, to_readable_content
from .tool_formats import Record
from .views import Conversation

MOVED_IMAGE = "[The image is in the next user message.]"
REMOVED_IMAGE = "[An image was removed, because this model does not accept images.]"

_IMAGE_TYPES = frozenset({"image", "image_url", "input_image"})


def move_result_images(conversation: Conversation) -> RepairResult | None:
    """Move the images in tool results to a user turn after those results."""
    dialect = conversation.dialect
    history = conversation.tool_history
    field = conversation.tool_format.output_field
    images_by_record_id = {
        id(result): images
        for result in _list_candidate_results(conversation)
        if (images := _replace_images(conversation, result, field, MOVED_IMAGE))
    }
    if not images_by_record_id:
        return None

    patch = ListPatch(conversation.items)
    results = iter(history.results)
    pending_images: list[Block] = []
    last_result_index = -1
    for index, codes in enumerate([*history.item_codes, "A"]):
        for _ in range(codes.count("T")):
            pending_images += images_by_record_id.get(id(next(results)), ())
            last_result_index = index
        if pending_images and codes[0] in "ACR":
            builder = MessageBuilder(dialect, dialect.build_message("user"), [])
            builder.add_media(pending_images)
            patch.insert_after(last_result_index, builder.build_message())
            pending_images = []
    return RepairResult(patch.apply_changes())


def remove_images(conversation: Conversation) -> RepairResult | None:
    """Replace the images everywhere but in a final user turn.

    An image that the user has just attached stays, so they see the backend's error.
    """
    is_changed = False
    field = conversation.tool_format.output_field
    for result in _list_candidate_results(conversation):
        is_changed |= bool(_replace_images(conversation, result, field, REMOVED_IMAGE))

    turn_codes = conversation.role_sequence.rstrip("SDx")
    has_user_turn = turn_codes.endswith("U")
    last_user_turn = conversation.items[len(turn_codes) - 1] if has_user_turn else None
    if conversation.dialect.supports_content_blocks:
        items = conversation.find_items_by_block(_IMAGE_TYPES)
    else:
        items = conversation.find_items_by_field("images")
    for item in items:
        if item.role and item is not last_user_turn:
            images = _replace_images(conversation, item, "content", REMOVED_IMAGE)
            is_changed |= bool(images)
    return RepairResult(conversation.items) if is_changed else None


def _list_candidate_results(conversation: Conversation) -> list[Record]:
    if conversation.dialect.supports_content_blocks:
        return conversation.structured_results
    return [result for result in conversation.tool_history.results if result.images]


def _replace_images(
    conversation: Conversation, record: Any, field: str, placeholder: str
) -> list[Block]:
    """Replace the images in `record`'s `field` with `placeholder`, and return them."""
    content = getattr(record, field)
    if not conversation.dialect.supports_content_blocks:
        if images := get_images(record):
            record.images = ABSENT
            parts = [to_readable_content(content), placeholder]
            setattr(record, field, join_contents(parts, "text"))
        return images

    blocks = decode_blocks(content)
    images = [block for block in blocks if block.type in _IMAGE_TYPES]
    if images:
        role = getattr(record, "role", ABSENT)
        text_type = conversation.dialect.get_text_type(role)
        text = encode_raw(placeholder)
        new_blocks = [
            build_block(text_type, text, {}) if block.type in _IMAGE_TYPES else block
            for block in blocks
        ]
        setattr(record, field, new_blocks)
    return images
