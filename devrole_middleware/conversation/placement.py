"""Moves each instruction to where the backend accepts it. It depends on no API.

An instruction is *hoisted* into the system prompt, or stays *inline* at the position of
its run. The inline instructions of a run become one note:

    position of the run       position of the note
    between two user turns    between their texts, in one merged turn
    after a user turn         at the end of that turn
    after a tool result       at the end of that result
    before a user turn        at the start of that turn
    anywhere else             in a new user turn

A turn that accepts no text is skipped. Under `hoist-only`, they become a system message
instead. For example, under `hoist`:

    index    0      1  2  3       4  5      6  7
    role     S      U  C  S       T  D      A  D
    action   hoist        inline     hoist     inline

Instruction 3 goes to the end of result 4. Instruction 7 is what the model answers, so
it is not hoisted and becomes a new turn.

Invariants:
- An instruction with content ends up in the system prompt, inline, or in both.
- A run that is the turn that the model answers is never hoisted or removed.
- A note's position depends only on the adjacent turns, so it is the same in the next
  request.
"""

from copy import replace
from typing import TYPE_CHECKING, Any

from msgspec import Struct

from ..body.values import ABSENT, NO_FIELDS, enclose_string
from ..policy import PLACEMENTS, Policy
from ..report import Move
from .content import (
    Media,
    Text,
    is_billing_line,
    is_readable,
    join_contents,
    merge_fields,
    merge_texts,
)
from .exchanges import Conversation
from .model import (
    INSTRUCTION,
    NO_RECORD,
    USER,
    ContentBuilder,
    Instruction,
    Message,
    Part,
    RequestContext,
    SystemLocation,
    ToolResult,
    build_message,
    is_same_speaker,
)
from .runs import Run, iter_runs, locate_leading_run

if TYPE_CHECKING:
    from ..apis import Dialect

_HOISTED_ROLES = dict.fromkeys(PLACEMENTS, ()) | {
    "hoist": ("developer",),
    "hoist-only": ("developer",),
    "hoist-all": ("developer", "system"),
}
_build_tuple = tuple.__new__  # twice as fast as a named tuple's own constructor
_ITEM = SystemLocation.ITEM
_UNSTORED_FIELD = SystemLocation.UNSTORED_FIELD


def rename_instructions(conversation: Conversation) -> None:
    """Give each developer message the role `system`."""
    for part in conversation.parts:
        is_developer = type(part) is Message and part.role == "developer"
        if is_developer and not conversation.is_exempt(part):
            message: Any = part
            message.role = "system"
            message.is_changed = True
            conversation.changes.moves.append(Move(message.index, "renamed"))


def place_instructions(conversation: Conversation) -> None:
    """Apply the policy's placement to every instruction of `conversation`."""
    policy, context = conversation.policy, conversation.context
    if not policy.system_role:
        _convert_system_field(conversation)
    moves = conversation.changes.moves
    placer = _Placer(conversation, conversation.dialect, policy, context, moves)
    leading_run = None
    for run in iter_runs(conversation, placer.parts):
        if run.previous is not None or context.is_continuation:
            placer.place_later_run(run)
        else:
            leading_run = run
    # The system prompt is last, because it depends on what the later runs hoist.
    if leading_run is not None:
        placer.place_leading_run(leading_run)
    elif placer.hoisted:
        placer.place_system_prompt([], [])
    if not moves:
        return

    moves.sort()
    if placer.builders:
        placer.write_notes()
    if placer.annotated:
        placer.merge_settings()
    conversation.set_parts(placer.parts)


def _convert_system_field(conversation: Conversation) -> None:
    """Replace the request's system field with a leading system message."""
    dialect = conversation.dialect
    content = dialect.get_system_prompt(conversation.body)
    if content is ABSENT or not is_readable(content):
        return
    if conversation.context.extends_stored:  # each turn would store another copy
        return
    dialect.set_system_prompt(conversation.body, ABSENT)
    message = Message(NO_RECORD, -1, INSTRUCTION, content, "system")
    conversation.set_parts([message, *conversation.parts])


class _Placer(Struct, gc=False):
    """Writes the runs of one conversation into its other parts.

    Attributes:
        moves: One for each instruction that has changed so far.
        parts: The new parts, up to the current run.
        annotated: The instructions that were sent with other fields.
        builders: The new content of the turns that take notes.
        merged_turns: Each turn that was merged, with the turn that now holds it.
    """

    conversation: Conversation
    dialect: Dialect
    policy: Policy
    context: RequestContext
    moves: list[Move]
    parts: list[Part] = []
    hoisted: list[Instruction] = []
    annotated: list[Instruction] = []
    builders: dict[Part, ContentBuilder] = {}
    merged_turns: dict[Part, Part] = {}
    expired_indexes: set[int] | None = None

    def place_later_run(self, run: Run) -> None:
        """Place a `run` that follows a turn, in this request or in a stored one."""
        inline = []
        needs_note = False
        for instruction in run.instructions:
            if instruction.fields and not self._read_fields(instruction):
                continue
            is_movable = (
                instruction.message.role in _HOISTED_ROLES[self.policy.placement]
                and not self.context.is_continuation
            ) or not instruction.texts
            if not is_movable or instruction.media or run.is_answered_turn():
                inline.append(instruction)
            elif not instruction.texts:
                self._add_moves([instruction], "removed")
            else:
                self.hoisted.append(instruction)
                if (
                    self.context.system_location is _UNSTORED_FIELD
                    and self.policy.system_role
                ):
                    inline.append(instruction)  # the next turn must have the text too
                    needs_note = True
        if not inline:
            return
        if (
            self.policy.placement != "hoist-only"
            or needs_note
            or not self.policy.system_role
        ):
            self._place_note(inline, run)
        else:
            self._place_system_message(inline, run)

    def place_leading_run(self, run: Run) -> None:
        """Place the `run` before the first turn, and the whole system prompt."""
        instructions = [
            instruction
            for instruction in run.instructions
            if not instruction.fields or self._read_fields(instruction)
        ]
        if (
            not self.hoisted
            and self.policy.system_role
            and self.context.keeps_lone_system
            and _is_lone_system(instructions)
        ):
            return self._keep_message(instructions[0])
        user_turn = None
        if run.next is None and self.context.expects_answer:
            user_turn = _choose_user_turn(instructions, self.context.system_location)

        leading = []
        inline = []
        for instruction in instructions:
            if instruction is user_turn:
                inline.append(instruction)
                continue
            if instruction.texts:
                leading.append(instruction)
            elif not instruction.media:
                self._add_moves([instruction], "removed")
                continue
            if (
                self.context.system_location is _UNSTORED_FIELD
                and self.policy.system_role
            ):
                inline.append(instruction)
            elif instruction.media:  # templates reject images in a system message
                inline.append(replace(instruction, texts=[]))
        self.place_system_prompt(leading, inline)

    def place_system_prompt(
        self, leading: list[Instruction], inline: list[Instruction]
    ) -> None:
        """Write `leading` and the hoisted instructions, and a note of `inline`."""
        system_prompt = leading + self.hoisted
        if len(system_prompt) > 1:  # a developer's text comes last, to take precedence
            system_prompt.sort(key=_is_developer_message)
        if not self.policy.system_role:
            inline[:0] = [replace(entry, media=[]) for entry in system_prompt]
            system_prompt = []
        if inline:
            self._place_before_next_turn(inline, locate_leading_run(self.parts))
        if not system_prompt:
            return
        if self.context.system_location is _ITEM:
            self.parts.insert(0, self._build_system_message(system_prompt))
            if self.dialect.system_field:  # llama.cpp renders even an empty one
                self.dialect.set_system_prompt(self.conversation.body, ABSENT)
        else:
            texts, _ = _collect_content(system_prompt)
            self.dialect.extend_system_prompt(self.conversation.body, texts)
            if not self.dialect.has_system_blocks:
                self._drop_block_fields(system_prompt)
        if leading:
            self._add_moves(leading, "folded", "leading")
        self._add_moves(self.hoisted, "hoisted", "leading")

    def write_notes(self) -> None:
        """Write the turns that take notes, and remove those that were merged."""
        for builder in self.builders.values():
            builder.write_content(self.dialect.input_text_type)
        if self.merged_turns:
            self.parts = [part for part in self.parts if part not in self.merged_turns]

    def merge_settings(self) -> None:
        """Move the instructions' settings into the body, and report lost fields."""
        self.annotated.sort(key=lambda instruction: instruction.message.index or 0)
        self.dialect.merge_settings(self.conversation.body, self.annotated)
        for instruction in self.annotated:
            self.conversation.changes.not_carried += instruction.fields

    def _read_fields(self, instruction: Instruction) -> bool:
        """Set aside the dialect's own fields. Return False if `instruction` expired."""
        self.annotated.append(instruction)
        for name in self.dialect.separate_fields:
            instruction.fields.pop(name, None)
        if self.expired_indexes is None:
            self.expired_indexes = self.dialect.find_expired(self.conversation.items)
        if instruction.message.index not in self.expired_indexes:
            return True
        self._add_moves([instruction], "removed")
        return False

    def _place_system_message(self, instructions: list[Instruction], run: Run) -> None:
        offset = instructions[0].offset
        start = run.find_start(self.parts)
        if _is_lone_system(instructions) and offset >= start:
            return self._keep_message(instructions[0])
        message = self._build_system_message(instructions)
        builder = ContentBuilder(message, [message.content])
        builder.add_media(_collect_content(instructions)[1])
        builder.write_content(self.dialect.input_text_type)
        self.parts.insert(max(offset, start), message)
        self._add_moves(instructions, "folded", "system")

    def _place_note(self, instructions: list[Instruction], run: Run) -> None:
        turn = run.previous
        if type(turn) is Message and turn.result_offset is not None:
            # The turn shares its item with results. Is it before the note, but last?
            is_last = len(turn.content) > turn.result_offset
            start = run.find_start(self.parts)
            if not is_last or instructions[0].offset < start:
                turn = self.parts[start - 2]
        if turn is None or not self.dialect.accepts_note(turn):
            return self._place_before_next_turn(instructions, run)
        if type(turn) is not ToolResult:
            return self._place_at_turn_end(instructions, turn, run.next)

        texts, media = _collect_content(instructions)
        if texts:
            note = self._format_note(texts)
            if note.fields:
                fields = self.dialect.adopt_note_fields(turn, note.fields)
                note.fields = fields or NO_FIELDS
                if fields is None:
                    self._drop_block_fields(instructions)
            text_type = self.dialect.input_text_type
            turn.set_content(join_contents((turn.content, note), text_type))
            self._add_moves(instructions, "noted", "result end", turn.index)
        if media:  # a result takes only the text
            with_media = [
                replace(entry, texts=[]) for entry in instructions if entry.media
            ]
            self._place_before_next_turn(with_media, run, is_reported=not texts)

    def _place_at_turn_end(
        self, instructions: list[Instruction], turn: Part, next_turn: Part | None
    ) -> None:
        texts, media = _collect_content(instructions)
        first_turn = self.merged_turns.get(turn, turn)
        builder = self._get_builder(first_turn)
        if texts or not media:
            builder.contents.append(self._format_note(texts))
        if media:
            builder.add_media(media)
        self._add_moves(instructions, "noted", "turn end", turn.index)
        if (
            next_turn
            and self._is_open_user_turn(next_turn)
            and is_same_speaker(turn, next_turn)
        ):
            builder.merge_part(next_turn)
            self.merged_turns[next_turn] = first_turn
            self.conversation.changes.merged_count += 1

    def _place_before_next_turn(
        self, instructions: list[Instruction], run: Run, *, is_reported: bool = True
    ) -> None:
        texts, media = _collect_content(instructions)
        turn = run.next
        spot = "turn start"
        if turn is None or not self._is_open_user_turn(turn):
            turn = build_message("user", ABSENT)
            spot = "new turn"
            offset = max(instructions[-1].offset, run.find_start(self.parts))
            self.parts.insert(min(offset, run.end), turn)
        builder = self._get_builder(turn)
        if texts or not media:
            builder.contents.insert(0, self._format_note(texts))
        if media:
            builder.add_media(media, at_start=True)
            # An instruction's text and its media may be two entries.
            instructions = list(
                {entry.message: entry for entry in instructions}.values()
            )
        if is_reported:
            self._add_moves(instructions, "noted", spot, turn.index)

    def _build_system_message(self, instructions: list[Instruction]) -> Message:
        """Build a system message with the texts and the fields of `instructions`."""
        texts = []
        field_sets = []
        for instruction in instructions:
            texts += instruction.texts
            if instruction.fields:
                field_sets.append(instruction.fields)
                instruction.fields = NO_FIELDS
        content = self.dialect.fold_texts(texts)
        message = Message(
            NO_RECORD, None, INSTRUCTION, content, "system", is_changed=True
        )
        if field_sets:
            message.set_fields(merge_fields(field_sets))
            self.conversation.changes.not_carried += _find_conflicts(field_sets)
        return message

    def _format_note(self, texts: list[Text]) -> Text:
        """Put `texts` into the policy's template. The note keeps their fields."""
        text = texts[0] if len(texts) == 1 else merge_texts(texts)
        prefix, suffix = self.policy.note_affixes
        return Text(enclose_string(prefix, text.string, suffix), text.fields)

    def _is_open_user_turn(self, turn: Part) -> bool:
        return turn.kind is USER and self.dialect.accepts_note(turn)

    def _get_builder(self, turn: Part) -> ContentBuilder:
        if turn not in self.builders:
            # Only the first turn and the latest can take another note.
            if len(self.builders) == 2:
                _, builder = self.builders.popitem()
                builder.write_content(self.dialect.input_text_type)
            self.builders[turn] = ContentBuilder(turn, [turn.content])
        return self.builders[turn]

    def _keep_message(self, instruction: Instruction) -> None:
        instruction.fields = NO_FIELDS
        self.parts.insert(instruction.offset, instruction.message)

    def _drop_block_fields(self, instructions: list[Instruction]) -> None:
        for instruction in instructions:
            for text in instruction.texts:
                if text.fields:
                    self.conversation.changes.not_carried += text.fields

    def _add_moves(
        self,
        instructions: list[Instruction],
        action: str,
        spot: str = "",
        target: int | None = None,
    ) -> None:
        for instruction in instructions:
            fields = (instruction.message.index, action, spot, target)
            self.moves.append(_build_tuple(Move, fields))


def _choose_user_turn(
    instructions: list[Instruction], system_location: SystemLocation
) -> Instruction | None:
    """Choose which of `instructions` becomes the user turn, if there is no turn."""
    non_empty = [entry for entry in instructions if entry.texts or entry.media]
    if not non_empty:
        # An empty note, because APIs reject an empty conversation.
        has_item = any(entry.message.index != -1 for entry in instructions)
        return instructions[-1] if has_item else None
    candidates = [
        entry
        for entry in non_empty
        if not (entry.texts and is_billing_line(entry.texts[0].string))
    ]
    if system_location is _ITEM and len(candidates) < 2:
        return None  # it is the only system message
    return (candidates or non_empty)[-1]


def _find_conflicts(field_sets: list[dict[str, Any]]) -> set[str]:
    """Return the names to which `field_sets` give more than one value."""
    last_values = {name: fields[name] for fields in field_sets for name in fields}
    return {
        name
        for fields in field_sets
        for name in fields
        if fields[name] is not last_values[name] and fields[name] != last_values[name]
    }


def _collect_content(instructions: list[Instruction]) -> tuple[list[Text], list[Media]]:
    """Return the texts of all `instructions`, and their media."""
    texts: list[Text] = []
    media: list[Media] = []
    for instruction in instructions:
        texts += instruction.texts
        media += instruction.media
    return texts, media


def _is_lone_system(instructions: list[Instruction]) -> bool:
    return len(instructions) == 1 and instructions[0].message.role == "system"


def _is_developer_message(instruction: Instruction) -> bool:
    return instruction.message.role == "developer"
