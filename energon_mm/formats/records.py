"""Converts a record of any schema to a `Conversation`. Each field is used, refused, or listed as unused."""

import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cache

from energon_mm.core.conversation import Conversation, Media, Turn
from energon_mm.core.errors import BadSample, add_error_context
from energon_mm.core.json_types import JsonObject
from energon_mm.formats.columns import ALL_MEDIA_KEYS
from energon_mm.formats.fields import (
    Fields,
    ensure_list,
    get_one_of,
    is_absent,
    parse_number,
    read_number,
    read_text,
    require_depth_within_limit,
    require_text_within_limit,
)
from energon_mm.formats.files import FileReader
from energon_mm.formats.grounding import refuse_unfilled_tags
from energon_mm.formats.media_options import apply_options
from energon_mm.formats.media_reader import LocatedMedia, MediaReader
from energon_mm.formats.pairs import join_pair
from energon_mm.formats.parts import MediaSlot, collect_unused_reference_fields
from energon_mm.formats.placement import ListedMedia, fill_slots, list_attached_media, read_listed_media
from energon_mm.formats.sample_context import SampleContext
from energon_mm.formats.sample_settings import apply_sample_settings
from energon_mm.formats.schemas import normalize_record
from energon_mm.formats.schemas.messages import read_messages
from energon_mm.formats.schemas.preference import split_pair
from energon_mm.formats.stored import has_stored_media
from energon_mm.formats.tool_calls import read_tools
from energon_mm.formats.turns import Message, add_reasoning
from energon_mm.formats.unread_media import refuse_unread_media
from energon_mm.formats.unsupported import refuse_unsupported_fields
from energon_mm.formats.unused import UnusedField, collect_unused_fields, make_field_error, normalize_key

_TRANSCRIPT_KEYS = ("transcript", "transcripts")
_STREAM_START_KEYS = ("video_start", "start_time", "start")
# `convert` writes `unused_keys`, and an `origin` of this form.
_STORED_ORIGIN = re.compile(r".* row \d+")
_ALWAYS_USED_KEYS = frozenset(["system", "tools", "functions", "unused_keys", *ALL_MEDIA_KEYS])


def read_record(
    record: object,
    files: FileReader,
    attached_files: Mapping[str, bytes] | None = None,
    ignored_keys: Collection[str] = (),
) -> Conversation:
    """Convert `record` to a conversation, whose media are read but not decoded.

    Args:
        record: A mapping in one of the schemas that docs/data.md lists.
        files: Resolves the file paths in `record`.
        attached_files: The other files of the record's sample in a tar, by part name. A record that references no
            media uses the media among them.
        ignored_keys: The names of unused fields that are neither refused nor listed in `unused_keys`.

    Raises:
        BadSample: The record is invalid, is over a limit, or has an unsupported field.
    """
    if not isinstance(record, Mapping):
        raise BadSample(f"a record must be a JSON object, not {repr(record)[:60]}")
    require_depth_within_limit(dict(record), "the record")
    if ignored_keys:  # The keys of a table are read in lowercase.
        ignored_keys = {*ignored_keys, *map(normalize_key, ignored_keys)}
    chosen, rejected = split_pair(record, ignored_keys)
    if rejected is None:
        reader = _RecordReader(chosen, files, attached_files or {}, ignored_keys)
        return reader.check_unused_files(reader.read_conversation())
    shared_files = cache(files)
    readers = [_RecordReader(side, shared_files, attached_files or {}, ignored_keys) for side in (chosen, rejected)]
    chosen_conversation = readers[0].read_conversation()
    with add_error_context("the rejected answer"):
        rejected_conversation = readers[1].read_conversation()
    return readers[0].check_unused_files(join_pair(chosen_conversation, rejected_conversation))


class _RecordReader:
    """Reads one record, and tracks which of its fields are used."""

    def __init__(
        self,
        record: Fields,
        files: FileReader,
        attached_files: Mapping[str, bytes],
        ignored_keys: Collection[str],
    ) -> None:
        # With a key for media, which the attached files stand for, the tags in a document's text refer to media.
        record = {"image": None, **record} if attached_files else record
        self._record, self._is_exchange, self._is_caption = normalize_record(record, ignored_keys)
        self._attached_files, self._ignored_keys = attached_files, ignored_keys
        self._media_reader = MediaReader(files)
        self._used_keys = set(_ALWAYS_USED_KEYS)
        if isinstance(origin := self._record.get("origin"), str) and _STORED_ORIGIN.fullmatch(origin):
            self._used_keys.add("origin")
        #: The unused fields of turns and parts. Those of the record follow from `_used_keys`.
        self._unused: list[UnusedField] = []

    def read_conversation(self) -> Conversation:
        """Return the conversation. The files beside the record are not checked yet."""
        turns_key, messages = read_messages(self._record, self._unused)
        self._used_keys.add(turns_key)
        self._attach_reasoning(messages)
        tools = read_tools(get_one_of(self._record, "tools", "functions"))
        require_text_within_limit(_count_characters(messages, tools))
        listed, slots = read_listed_media(self._record), _find_slots(messages)
        if self._attached_files and not listed and all(slot.reference is None for slot in slots):
            listed = list_attached_media(self._attached_files)
        # All media are located, which checks the size limits, before any file is read.
        stream_media: list[LocatedMedia] = []
        slot_media: list[LocatedMedia] = []
        if any(message.role == "stream" for message in messages):
            stream_media = self._locate_stream(listed)
            listed = {kind: references for kind, references in listed.items() if kind == "audio"}
        if slots or listed:
            fill_slots(messages, slots, listed)
            slots = _find_slots(messages)
            self._attach_transcripts(slots)
            slot_media = [self._media_reader.locate(slot.kind, slot.reference) for slot in slots]
        stream = self._read_stream(stream_media) if stream_media else ()
        media = (self._read_slot(slot, located) for slot, located in zip(slots, slot_media, strict=True))
        conversation = Conversation(tuple([_make_turn(message, media) for message in messages]), tools, stream)
        if slots and messages[0].role == "assistant" and len(messages) == 1 and not conversation.is_document:
            raise BadSample("a document has media, and also tools or reasoning; add a user turn for the media")
        conversation = self._read_other_fields(conversation)
        if slots:
            refuse_unfilled_tags(conversation)
        elif self._is_caption:
            raise BadSample(
                "the caption has no media; add `image`, `audio` or `video`, or convert with --field image=COLUMN. "
                "To train the text alone, name it `text`",
                "tags and media differ",
            )
        return conversation

    def _read_slot(self, slot: MediaSlot, located: LocatedMedia) -> Media:
        transcript = None if is_absent(slot.transcript) else read_text(slot.transcript, "transcript")
        media = located.read(tagged=slot.tagged, transcript=transcript)
        if fields := self._remove_ignored([*slot.other_fields, *collect_unused_reference_fields(slot.reference)]):
            part_sample = SampleContext(Conversation((Turn("user", (media,)),)))
            media = apply_options(fields, [media], part_sample).get(media, media)
            self._unused += fields
        return media

    def _remove_ignored(self, fields: list[UnusedField]) -> list[UnusedField]:
        return [field for field in fields if field.name not in self._ignored_keys] if self._ignored_keys else fields

    def _attach_reasoning(self, messages: list[Message]) -> None:
        """A record's `reasoning_content` belongs to its answer, if it has only one."""
        if is_absent(reasoning := self._record.get(key := "reasoning_content")) or key in self._ignored_keys:
            return
        answers = [message for message in messages if message.role == "assistant"]
        if len(answers) == 1 and add_reasoning(answers[0], UnusedField("record", key, reasoning)):
            self._used_keys.add(key)

    def _locate_stream(self, listed: ListedMedia) -> list[LocatedMedia]:
        kinds = [kind for kind in listed if kind != "audio"]
        if len(kinds) > 1 or any(kind != "image" and len(listed[kind]) > 1 for kind in kinds):
            counts = " and ".join(f"{len(listed[kind])} {kind}" for kind in kinds)
            raise BadSample(f"found {counts} files for a stream; use either images, one video or one embeddings file")
        self._unused += collect_unused_reference_fields([listed[kind] for kind in kinds])
        return [self._media_reader.locate(kind, reference) for kind in kinds for reference in listed[kind]]

    def _read_stream(self, stream_media: list[LocatedMedia]) -> tuple[Media, ...]:
        self._used_keys.update(_STREAM_START_KEYS)
        raw_starts = {key: value for key in _STREAM_START_KEYS if not is_absent(value := self._record.get(key))}
        start_seconds = 0.0
        # Converted datasets may have a non-zero `video_start` beside images. It has no effect, and they must open.
        if stream_media[0].kind == "image" and not self._is_stored_image_stream():
            self._refuse_nonzero_starts(raw_starts)
        else:
            starts = {key: read_number(value, key) for key, value in raw_starts.items()}
            start_seconds = get_one_of(starts, *starts) or 0.0
        return tuple(media.read(start_seconds=start_seconds) for media in stream_media)

    def _is_stored_image_stream(self) -> bool:
        return "origin" in self._used_keys and has_stored_media(self._record, "image")

    def _refuse_nonzero_starts(self, raw_starts: Fields) -> None:
        for key, value in raw_starts.items():
            if parse_number(value) != 0 and key not in self._ignored_keys:
                raise make_field_error(
                    UnusedField("record", key, value),
                    f"is {repr(value)[:60]}, but a stream of `images` has no timestamps; "
                    "remove the key and the images before that time",
                )

    def _attach_transcripts(self, slots: list[MediaSlot]) -> None:
        audio_slots = [slot for slot in slots if slot.kind == "audio"]
        if not audio_slots:
            return
        lists = {key: ensure_list(self._record[key]) for key in _TRANSCRIPT_KEYS if key in self._record}
        transcripts = get_one_of(lists, *lists) if lists else None
        # With any other count, transcripts cannot be matched to slots. Distillation then reports them as missing.
        if transcripts and len(transcripts) == len(audio_slots):
            self._used_keys.update(_TRANSCRIPT_KEYS)
            for slot, transcript in zip(audio_slots, transcripts, strict=True):
                candidates = {"part.transcript": slot.transcript, "transcript": transcript}
                slot.transcript = get_one_of(candidates, *candidates)

    def _read_other_fields(self, conversation: Conversation) -> Conversation:
        """Apply the sample's settings, refuse other fields that affect training, and list the rest."""
        unused = self._remove_ignored([*collect_unused_fields(self._record, self._used_keys, "record"), *self._unused])
        if unused:
            conversation = apply_sample_settings(sample := SampleContext(conversation), unused)
            refuse_unsupported_fields(unused, sample, self._is_exchange)
        earlier_keys = [name for name in ensure_list(self._record.get("unused_keys")) if isinstance(name, str)]
        return self._list_unused(conversation, unused, earlier_keys)

    def check_unused_files(self, conversation: Conversation) -> Conversation:
        """Refuse media beside the record that `conversation` does not use, and list the other files."""
        if not self._attached_files:
            return conversation
        used_ids = {id(media.content) for media in _list_files(conversation)}
        files = [
            UnusedField("file", name, data) for name, data in self._attached_files.items() if id(data) not in used_ids
        ]
        return self._list_unused(conversation, self._remove_ignored(files), conversation.unused_keys)

    def _list_unused(
        self, conversation: Conversation, unused: list[UnusedField], earlier_keys: Sequence[str]
    ) -> Conversation:
        if unused:
            refuse_unread_media(unused, conversation, _list_files(conversation), self._media_reader)
        keys = tuple(dict.fromkeys([*earlier_keys, *(field.name for field in unused)]))
        return replace(conversation, unused_keys=keys) if keys else conversation


def _list_files(conversation: Conversation) -> list[Media]:
    return [file for media in conversation.iter_all_media() for file in (media, *media.frames)]


def _count_characters(messages: list[Message], tools: list[JsonObject] | None) -> int:
    text_length = sum(len(part) for message in messages for part in message.parts if isinstance(part, str))
    return text_length + sum(len(str(value)) for value in (tools, *(message.extras for message in messages)) if value)


def _find_slots(messages: list[Message]) -> list[MediaSlot]:
    return [part for message in messages for part in message.parts if isinstance(part, MediaSlot)]


def _make_turn(message: Message, media: Iterator[Media]) -> Turn:
    """Return `message` as a turn, with the next item of `media` in each slot."""
    parts = tuple([part if isinstance(part, str) else next(media) for part in message.parts])
    return Turn(
        message.role,
        parts,
        message.learn,
        message.extras,
        message.num_frames,
        message.learned_frames,
        message.weight,
        message.weight_changes,
    )
