"""The Energon task encoder."""

import os
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import replace
from itertools import chain
from typing import Self

import torch
import transformers
from megatron.energon import (
    Cooker,
    MapDataset,
    PackedSamplesOutput,
    Sample,
    SavableDataset,
    SkipSample,
    TaskEncoder,
    WorkerConfig,
    stateless,
)

from energon_mm.core.batch import Batch
from energon_mm.core.config import Config
from energon_mm.core.conversation import Conversation
from energon_mm.core.errors import BadSample, ConfigError, add_error_context
from energon_mm.data.drops.datasets import CountingDataset
from energon_mm.data.drops.estimator import DropRateEstimator
from energon_mm.data.drops.guard import DropGuard
from energon_mm.data.drops.tracker import DropTracker
from energon_mm.data.energon_internals import (
    BaseIndexedDatasetFactory,
    LoadedDataset,
    open_local_shards_directly,
    take_carried_over_samples,
    wrap_sample_restore,
)
from energon_mm.data.sample_loading import guard_loading
from energon_mm.data.sample_reader import cook_record, get_source_name, read_sample
from energon_mm.data.samples import EncodedSample
from energon_mm.data.state.shard_monitor import ShardMonitor
from energon_mm.data.worker_batches import CollatedBatch, count_usage
from energon_mm.formats.files import build_directory_reader
from energon_mm.formats.records import read_record
from energon_mm.media.image.decoders import DeviceJpegDecoder
from energon_mm.modalities.base import JointModality, Target
from energon_mm.pipeline.pipeline import Pipeline
from energon_mm.text.renderer import Renderer
from energon_mm.transport.flat_buffer import FlatTensorBuffer
from energon_mm.transport.worker_output import WorkerOutput

# One encoder may serve a training and a validation dataset, and its hooks take nothing but the sample.
_is_training: ContextVar[bool] = ContextVar("is_training", default=False)


@contextmanager
def _set_training() -> Iterator[None]:
    token = _is_training.set(True)
    try:
        yield
    finally:
        _is_training.reset(token)


class MultimodalTaskEncoder(TaskEncoder):
    """The task encoder for Energon's `get_train_dataset` and `get_val_dataset`, and for `build_loader`.

    Under plain Energon, batches also have Energon's `__restore_key__`. A subclass may change or drop a sample in
    `encode_sample`, before it is read, or in `postencode_sample`, once it is decoded. Both work with packing.
    """

    cookers = (Cooker(cook_record),)
    # Energon's decoder ignores EXIF and transparency, and fills the shuffle buffer with floats.
    decoder = None
    # `BadSample` is counted and skipped before Energon sees it. Anything else stops the run.
    __default_failure_tolerance__ = 1

    def __init__(self, config: Config) -> None:
        super().__init__()
        self.config = config
        self.pipeline = Pipeline(config)
        if config.data.decode_jpeg_on_device and isinstance(self.pipeline.spec.modalities.get("image"), JointModality):
            raise ConfigError(f"model type {config.model.type} decodes in workers; remove data.decode_jpeg_on_device")
        self._target = Target(torch.device("cpu"), torch.float32)
        self._defers_finish = False
        self._reset_tracking()

    @classmethod
    def from_config(cls, config: Config) -> Self:
        """Load the tokenizer and the processor settings that `config.model` names."""
        return cls(config)

    def __reduce__(self) -> tuple[type[Self], tuple[Config]]:
        return type(self), (self.config,)

    def clone_for_loader(self, config: Config) -> Self:
        """Return a copy with its own drop counts, which sends compact batches and leaves the finish to the trainer."""
        if config.model_copy(update={"data": self.config.data}) != self.config:
            raise ConfigError("the encoder was built from another config; only the data section may differ")
        clone = object.__new__(type(self))
        clone.__dict__.update(vars(self), config=config, _defers_finish=True)
        clone._reset_tracking()
        return clone

    def _reset_tracking(self) -> None:
        self._drop_rate_estimator = DropRateEstimator(self._encode_for_estimate)
        self.drop_tracker = DropTracker(DropGuard(self.config.data.max_drop_rate, self._drop_rate_estimator))
        self.shard_monitors: list[ShardMonitor] = []
        # Energon adds a stage for this hook unless it is the default one, and saved states list the stages.
        has_own_hook = type(self).postencode_sample is not MultimodalTaskEncoder.postencode_sample
        if self.config.sequence.packing or has_own_hook:
            self.postencode_sample = stateless(lambda sample: self._postencode_or_skip(sample))
        else:
            self.postencode_sample = super().postencode_sample

    @property
    def tokenizer(self) -> transformers.PreTrainedTokenizerBase:
        """The checkpoint's tokenizer, with the placeholder tokens added."""
        return self.pipeline.spec.tokenizer

    @property
    def renderer(self) -> Renderer:
        """Renders conversations as text. For `videollm_online`, it has the fragments of live inference."""
        return self.pipeline.spec.renderer

    @property
    def special_token_ids(self) -> dict[str, int]:
        """The placeholder id of each modality, as `MimoModelConfig` takes them."""
        return self.pipeline.vocabulary.special_token_ids

    def encode_records(
        self,
        records: Iterable[Mapping[str, object]],
        root: str | os.PathLike[str] | None = None,
        generation: bool = False,
    ) -> Batch:
        """Return one batch on the CPU, with no dataset or loader.

        Args:
            records: Records in any input format.
            root: The directory of relative media paths. The default is the working directory.
            generation: Return left-padded prompts, without a final assistant turn or labels.

        Raises:
            BadSample: A record cannot be trained on.
        """
        read_file, examples = build_directory_reader(root or "."), []
        for row_number, record in enumerate([records] if isinstance(records, Mapping) else records, 1):
            with add_error_context(f"row {row_number}"):
                examples.append(self.pipeline.load(self.pipeline.plan(read_record(record, read_file), generation)))
        if not examples:
            raise ValueError("encode_records needs at least one record")
        return self.pipeline.finish(self.pipeline.collate(examples, generation), self._target)

    def plan_sample(self, sample: Sample) -> EncodedSample:
        return self.plan_conversation(sample, *read_sample(sample))

    def plan_conversation(self, sample: Sample, conversation: Conversation, name: str) -> EncodedSample:
        with add_error_context(name):
            if _is_training.get():
                conversation = self._augment_with_sample_seed(conversation)
            example = replace(self.pipeline.plan(conversation), source=get_source_name(sample), name=name)
        return EncodedSample.derive_from(
            sample,
            examples=[example],
            length=self.pipeline.compute_packed_length(example),
            byte_count=example.byte_count,
            cost=self.pipeline.packer.compute_cost(example),
        )

    @stateless(restore_seeds=True)
    def _augment_with_sample_seed(self, conversation: Conversation) -> Conversation:
        return self.pipeline.augment(conversation)

    def load_sample(self, sample: EncodedSample) -> EncodedSample:
        defers_jpeg = self.config.data.decode_jpeg_on_device and self._defers_finish
        with add_error_context(sample.examples[0].name):
            example = self.pipeline.load(sample.examples[0], DeviceJpegDecoder if defers_jpeg else None)
        return EncodedSample.derive_from(sample, examples=[example])

    # Energon's hooks, in the order in which a sample passes through them.

    @stateless
    def encode_sample(self, sample: Sample) -> EncodedSample:
        """Plan one Energon sample, or raise `BadSample` to drop it. With packing, it is decoded once it has a pack."""
        planned = self.plan_sample(sample)
        return planned if self.config.sequence.packing else self.load_sample(planned)

    @stateless
    def select_next_pack(self, samples: Iterator[EncodedSample]) -> PackedSamplesOutput:
        return self._select_pack(take_carried_over_samples(samples), samples)

    @stateless
    def select_samples_to_pack(self, samples: list[EncodedSample]) -> PackedSamplesOutput:
        """Energon calls this in place of `select_next_pack` if it is given a `packing_buffer_size`."""
        return self._select_pack(samples, ())

    def _select_pack(self, buffered: list[EncodedSample], stream: Iterable[EncodedSample]) -> PackedSamplesOutput:
        unread = iter(buffered)
        pack, unselected = self.pipeline.packer.take_pack(chain(unread, stream), len(buffered))
        return PackedSamplesOutput([pack], [*unselected, *unread])

    @stateless
    def postencode_sample(self, sample: EncodedSample) -> EncodedSample:
        """Return the sample with its media decoded, or raise `BadSample` to drop it."""
        return self.load_sample(sample) if self.config.sequence.packing else sample

    @stateless
    def pack_selected_samples(self, samples: list[EncodedSample]) -> EncodedSample:
        if not samples:  # Every member failed to decode.
            raise SkipSample
        examples = [example for sample in samples for example in sample.examples]
        return EncodedSample.derive_from(samples[0], examples=examples)

    @stateless
    def batch(self, samples: list[EncodedSample]) -> CollatedBatch:
        self.drop_tracker.record_batch()
        examples = [example for sample in samples for example in sample.examples]
        if not examples:  # All were dropped on resume. The loader skips a batch with no payload.
            return {"__restore_key__": None}
        usage = count_usage(examples, capacity=len(samples) * self.config.sequence.max_length)
        return {"compact": self.pipeline.collate(examples), "usage": usage, "__restore_key__": None}

    @stateless
    def encode_batch(self, batch: CollatedBatch) -> Mapping[str, object]:
        if "compact" not in batch:
            return batch
        content: Mapping[str, object]
        if self._defers_finish:
            buffer = FlatTensorBuffer.flatten(batch["compact"], self._target.pool)
            content = {"layout": buffer.layout, "payload": buffer.payload, "usage": batch["usage"]}
        else:
            content = self.pipeline.finish(batch["compact"], self._target)
        return WorkerOutput({**content, "__restore_key__": batch.get("__restore_key__")}, self._target.pool)

    # Energon's hooks that build the chain of datasets.

    def build_train_datasets(self, *, datasets: list[LoadedDataset], **settings: object) -> SavableDataset:
        self._prepare_sources(datasets)
        with _set_training():
            return super().build_train_datasets(datasets=datasets, **self._add_packing_setting(settings))

    def build_val_datasets(self, *, datasets: list[LoadedDataset], **settings: object) -> SavableDataset:
        self._prepare_sources(datasets)
        return super().build_val_datasets(datasets=datasets, **self._add_packing_setting(settings))

    def _prepare_sources(self, sources: list[LoadedDataset]) -> None:
        for source in sources:
            guard_loading(source.dataset)
            open_local_shards_directly(source.dataset)
            self._drop_rate_estimator.add_source(source)
            if isinstance(source.dataset, BaseIndexedDatasetFactory):
                self.shard_monitors.append(ShardMonitor(source.dataset))

    def _add_packing_setting(self, settings: dict[str, object]) -> dict[str, object]:
        if self.config.sequence.packing:
            return {**settings, "packing_buffer_size": settings.get("packing_buffer_size") or "stream"}
        if settings.get("packing_buffer_size") is not None:
            raise ConfigError("packing_buffer_size is set, but the config has no sequence.packing: true")
        return settings

    def build_encode_sample(self, dataset: SavableDataset, *, worker_config: WorkerConfig) -> SavableDataset:
        encoded = MapDataset(
            CountingDataset(dataset, self.drop_tracker),
            self._augment_and_encode_or_skip if _is_training.get() and self.pipeline.augment else self._encode_or_skip,
            stateless_map_fn=True,
            failure_tolerance=1,
            worker_config=worker_config,
        )
        if self._defers_finish:
            wrap_sample_restore(encoded, self.drop_tracker.replay)
        return encoded

    def _encode_or_skip(self, sample: Sample) -> EncodedSample:
        try:
            return self.encode_sample(self.preencode_sample(sample))
        except BadSample as error:
            return self._drop_sample(sample, error)

    def _augment_and_encode_or_skip(self, sample: Sample) -> EncodedSample:
        with _set_training():
            return self._encode_or_skip(sample)

    def _postencode_or_skip(self, sample: EncodedSample) -> EncodedSample:
        try:
            return type(self).postencode_sample(self, sample) if sample.examples else sample
        except BadSample as error:
            return self._drop_sample(sample, error)

    def _encode_for_estimate(self, sample: Sample, decodes_media: bool) -> None:
        """Raise `BadSample` if `sample` would be dropped, without counting it."""
        if type(self) is MultimodalTaskEncoder:
            encoded = self.plan_sample(sample)
        else:  # A subclass may drop a sample in any hook.
            encoded = type(self).postencode_sample(self, self.encode_sample(self.preencode_sample(sample)))
        if decodes_media:
            self.pipeline.load(encoded.examples[0])

    def _drop_sample(self, sample: Sample, error: BadSample) -> EncodedSample:
        """Energon cannot skip a sample that a state lists. One that the saving release accepted becomes empty."""
        if sample.__key__ not in str(error):  # A subclass raised it.
            error = BadSample(f"sample {sample.__key__}: {error}", error.reason)
        self.drop_tracker.record_drop(get_source_name(sample), error)
        if not self.drop_tracker.is_replaying:
            raise SkipSample from None
        return EncodedSample.derive_from(sample, examples=[])
