"""The optional features that a sample uses, which `check` counts."""

from energon_mm.core.conversation import Conversation
from energon_mm.core.media_options import NO_OPTIONS, TIME_RANGE_OPTIONS
from energon_mm.pipeline.examples import Example


def list_sample_features(conversation: Conversation, example: Example) -> tuple[str, ...]:
    options = [media.options for media in conversation.iter_all_media() if media.options is not NO_OPTIONS]
    is_used_by_feature = {
        "documents": conversation.is_document,
        "loss weights": any(view.weights is not None for view in (example, *example.views.values())),
        "boxes": example.boxes,
        "clips": any(values.has_time_range for values in options),
        "media options": any(values.to_dict().keys() - TIME_RANGE_OPTIONS for values in options),
        "template arguments": conversation.template_arguments,
        "pairs": conversation.rejected,
    }
    return tuple(feature for feature, is_used in is_used_by_feature.items() if is_used)
