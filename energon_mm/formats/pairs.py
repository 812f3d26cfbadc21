"""Joins the two conversations of a preference pair."""

from dataclasses import replace

from energon_mm.core.conversation import Conversation, Media, Turn
from energon_mm.core.errors import BadSample


def join_pair(chosen: Conversation, rejected: Conversation) -> Conversation:
    """Return `chosen` with `rejected`. Equal media become one object, and the history that both have is not trained."""
    media_by_key = {_get_media_key(media): media for media in chosen.iter_all_media()}
    rejected = rejected.map_turn_media(lambda media: media_by_key.get(_get_media_key(media), media))
    if rejected.stream and list(map(_get_media_key, rejected.stream)) == list(map(_get_media_key, chosen.stream)):
        rejected = replace(rejected, stream=chosen.stream)
    if replace(rejected, unused_keys=chosen.unused_keys) == chosen:
        raise BadSample("the chosen and the rejected answer are the same; remove the row", "incomplete pair")
    prompt_length = 0
    for index, (chosen_turn, rejected_turn) in enumerate(zip(chosen.turns, rejected.turns, strict=False)):
        if (chosen_turn.role, chosen_turn.text) != (rejected_turn.role, rejected_turn.text):
            break
        if chosen_turn.role == "assistant" and chosen_turn.extras != rejected_turn.extras:
            break
        if chosen_turn.role in ("user", "tool", "stream"):
            prompt_length = index + 1
    return replace(
        chosen,
        turns=_disable_loss(chosen.turns, prompt_length),
        unused_keys=tuple(dict.fromkeys([*chosen.unused_keys, *rejected.unused_keys])),
        rejected=replace(rejected, turns=_disable_loss(rejected.turns, prompt_length)),
    )


def _get_media_key(media: Media) -> tuple[object, ...]:
    content = media.content if isinstance(media.content, bytes) else media.content.identity
    frames = tuple(map(_get_media_key, media.frames))
    return media.kind, content, frames, media.tagged, media.transcript, media.start_seconds, media.options


def _disable_loss(turns: tuple[Turn, ...], count: int) -> tuple[Turn, ...]:
    history = (replace(turn, learn=False, learned_frames=0, weight=1.0, weight_changes=()) for turn in turns[:count])
    return (*history, *turns[count:])
