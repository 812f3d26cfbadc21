"""The task encoder of `check`, which reports on each sample and makes no batches."""

from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple, Self

from megatron.energon import Sample, edataclass, stateless

from energon_mm.core.config import Config, DataConfig
from energon_mm.core.errors import BadSample, OverlongSample
from energon_mm.data.sample_reader import get_source_name, read_sample
from energon_mm.data.single_pass import iter_single_pass
from energon_mm.data.sources import build_worker_config, open_split
from energon_mm.data.task_encoder import MultimodalTaskEncoder
from energon_mm.pipeline.cost import CostModel
from energon_mm.pipeline.sample_features import list_sample_features

_REPORTS_PER_BATCH = 256


class SampleReport(NamedTuple):
    source: str
    key: str
    #: The token count. It is also known for most overlong samples.
    length: int | None = None
    trained_token_count: int = 0
    media_token_count: int = 0
    truncated: bool = False
    lost_reasoning: bool = False
    #: What the packer sees: the tokens of the longest view without padding, the buffered bytes, and the cost.
    packing: tuple[int, int, float] = (0, 0, 0.0)
    features: tuple[str, ...] = ()
    #: Why the sample is dropped, if it is.
    reason: str | None = None
    message: str = ""
    unused_keys: tuple[str, ...] = ()


@edataclass
class _ReportedSample(Sample):
    report: SampleReport


class CheckEncoder(MultimodalTaskEncoder):
    def __init__(self, config: Config, decodes_media: bool) -> None:
        super().__init__(config.copy_with("sequence", packing=False, pad_to_multiple_of=1))
        self._decodes_media = decodes_media
        self._cost_model = CostModel.from_checkpoints(self.pipeline.spec, config.model)

    def __reduce__(self) -> tuple[type[Self], tuple[Config, bool]]:  # type: ignore[override]
        return type(self), (self.config, self._decodes_media)

    @stateless
    def encode_sample(self, sample: Sample) -> _ReportedSample:
        names = get_source_name(sample), sample.__key__
        unused_keys: tuple[str, ...] = ()
        try:
            conversation, name = read_sample(sample)
            unused_keys = conversation.unused_keys
            planned = self.plan_conversation(sample, conversation, name)
            if self._decodes_media:
                self.load_sample(planned)
        except BadSample as error:
            length = error.length if isinstance(error, OverlongSample) else None
            report = SampleReport(*names, length, reason=error.reason, message=str(error))
        else:
            (example,) = planned.examples
            media_token_count = sum(sum(span.plan.counts) for span in example.media_spans)
            counts = len(example.ids), example.trained_token_count, media_token_count
            packing = planned.length, planned.byte_count, self._cost_model.compute_cost(example)
            features = list_sample_features(conversation, example)
            report = SampleReport(*names, *counts, example.truncated, example.lost_reasoning, packing, features)
        return _ReportedSample.derive_from(sample, report=report._replace(unused_keys=unused_keys))

    @stateless
    def batch(self, samples: list[_ReportedSample]) -> dict[str, object]:
        return {"reports": [sample.report for sample in samples], "__restore_key__": None}

    @stateless
    def encode_batch(self, batch: dict[str, object]) -> dict[str, object]:
        return batch


def iter_sample_reports(
    encoder: CheckEncoder, split: str, workers: int, rank: int = 0, world_size: int = 1
) -> Iterator[list[SampleReport]]:
    for batch in iter_single_pass(encoder, split, workers, _REPORTS_PER_BATCH, rank, world_size):
        yield batch["reports"]


def read_blend_weights(data: DataConfig) -> dict[str, float]:
    """Return each training source's share of the samples by name, in any unit. It is empty for a single dataset."""
    weights: defaultdict[str, float] = defaultdict(float)
    for source in open_split(data.path, "train", build_worker_config(data, workers=0), shuffle=False).datasets:
        if source.weight is not None:
            weights[str(source.dataset.path)] += source.weight
        elif source.repetitions is not None:
            weights[str(source.dataset.path)] += source.repetitions * len(source.dataset)
    return weights
