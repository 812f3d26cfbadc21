"""The settings that a blend source's `tags` make for all of its samples. Other tags are the user's own."""

from collections.abc import Mapping
from dataclasses import replace

from energon_mm.core.conversation import Conversation, Media, Turn
from energon_mm.core.errors import BadSample, ConfigError
from energon_mm.formats.fields import read_text, read_weight
from energon_mm.formats.media_options import add_default_options, read_option_value
from energon_mm.formats.parts import MEDIA_TAG
from energon_mm.formats.sample_settings import ARGUMENTS_KEY, read_template_arguments
from energon_mm.formats.unused import UnusedField

_OPTIONS_BY_KIND = {"image": ("min_pixels", "max_pixels"), "video": ("min_pixels", "max_pixels", "fps", "nframes")}
_OPTION_TAGS = (*_OPTIONS_BY_KIND["video"], "frame_rate")
_SETTING_TAGS = frozenset(["loss_weight", "caption_prompt", ARGUMENTS_KEY, *_OPTION_TAGS])


def apply_source_tags(conversation: Conversation, tags: Mapping[str, object], source_name: str) -> Conversation:
    """Return `conversation` with the source's settings. Its own take precedence, and the weights are multiplied.

    Raises:
        ConfigError: A tag has an invalid value.
    """
    if _SETTING_TAGS.isdisjoint(tags):
        return conversation
    try:
        weight = read_weight(tags.get("loss_weight", 1), "loss_weight")
        arguments = read_template_arguments(tags.get(ARGUMENTS_KEY, {}))
        prompt = None if "caption_prompt" not in tags else read_text(tags["caption_prompt"], "`caption_prompt`")
        if prompt and MEDIA_TAG.search(prompt):
            raise BadSample("`caption_prompt` has a media tag; remove it, because the media come first")
        options = {
            name: read_option_value(name, UnusedField("source", name, tags[name]))
            for name in _OPTION_TAGS
            if name in tags
        }
        add_default_options(Media("video", "its options"), options)
    except BadSample as error:
        raise ConfigError(f"the `tags` of {source_name} are invalid: {error}") from None

    if options and conversation.stream:
        raise BadSample(f"the source's `{min(options)}` cannot apply to a stream; remove the tag", "unsupported field")

    def add_options(media: Media) -> Media:
        names = (*_OPTIONS_BY_KIND.get(media.kind, ()), *(["frame_rate"] if media.frames else []))
        return add_default_options(media, {name: options[name] for name in names if name in options})

    def add_settings(view: Conversation) -> Conversation:
        if prompt is not None and view.is_document:
            view = _add_caption_prompt(view, prompt)
        view_arguments = {} if view.is_document else arguments | (view.template_arguments or {})
        return replace(
            view,
            weight=view.weight * weight,
            template_arguments=view_arguments or view.template_arguments,
            rejected=view.rejected and add_settings(view.rejected),
        )

    return add_settings(conversation.map_turn_media(add_options) if options else conversation)


def _add_caption_prompt(document: Conversation, prompt: str) -> Conversation:
    """Return a caption as an exchange. A document with no media, or with text before any, is not a caption."""
    (turn,) = document.turns
    media = tuple(part for part in turn.parts if isinstance(part, Media))
    if not media or turn.parts[: len(media)] != media:
        return document
    caption = turn.text.removeprefix("\n") if media[-1].tagged else turn.text
    return replace(document, turns=(Turn("user", (*media, prompt)), replace(turn, parts=(caption,))))
