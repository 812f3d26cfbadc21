"""The benchmark datasets, generated from seeds. Every sample has distinct media."""

import json
import random
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

from energon_mm.data.conversion.convert import convert_records
from synthetic import media
from synthetic.checkpoints import REPOSITORY_ROOT, get_checkpoint

CACHE_DIRECTORY = REPOSITORY_ROOT / ".cache/benchmarks"
PHOTO_SIZES = [(500, 375), (640, 480), (640, 427), (480, 640), (800, 600), (1024, 768), (1280, 853), (1600, 1067)]


def generate_photo(seed):
    return "jpg", media.encode_image(media.generate_photo(*PHOTO_SIZES[seed % len(PHOTO_SIZES)], seed))


def generate_thumbnail(seed):
    return "jpg", media.encode_image(media.generate_photo(96 + seed % 5 * 16, 96 + seed % 3 * 16, seed))


def generate_large_photo(seed):
    return "jpg", media.encode_image(media.generate_photo(4000, 3000, seed))


def generate_page(seed):
    return "png", media.encode_image(media.generate_page(1583, 2048, seed), "PNG")


def generate_speech(seed):
    sample_rate, seconds = (16_000, 44_100, 48_000)[seed % 3], random.Random(seed).uniform(3, 7)
    return "flac", media.encode_audio(media.generate_speech(seconds, sample_rate, seed), sample_rate, "FLAC")


def generate_long_speech(seed):
    return "flac", media.encode_audio(media.generate_speech(600, seed=seed), format="FLAC")


def generate_video(seed, seconds=8):
    return "mp4", media.encode_video(media.generate_panning_frames(30 * seconds, 640, 360, seed), fps=30)


def generate_chat(seed, turn_count=2):
    generator, messages = random.Random(seed), []
    for index in range(turn_count // 2):
        for role, word_count_range in (("user", (6, 16)), ("assistant", (10, 60))):
            text_seed = 1000 * seed + 2 * index + (role == "user")
            text = media.generate_sentence(generator.randint(*word_count_range), text_seed)
            messages.append({"role": role, "content": text})
    return messages


def generate_stream(seed, frame_count):
    messages = [{"role": "user", "content": "Narrate."}]
    for index in range(frame_count // 10):
        messages.append({"role": "stream", "num_frames": 10, "learn": True})
        messages.append({"role": "assistant", "content": media.generate_sentence(8, seed + index)})
    return messages


@dataclass
class Workload:
    model: dict[str, object]
    sample_count: int
    #: For each media kind, a function from a seed to a file's suffix and content.
    media_generators: dict[str, Callable[[int], tuple[str, bytes]]] = field(default_factory=dict)
    generate_messages: Callable[[int], list[dict[str, object]]] = generate_chat
    batch_size: int = 8
    #: The number of packs that hold about `batch_size` samples.
    packed_batch_size: int = 1
    max_length: int = 4096
    #: The goal for the baseline's CPU time divided by the loader's.
    target_ratio: float = 1.0
    has_long_text: bool = False

    @property
    def round_count(self) -> int:
        """The default number of rounds. It is lower for large samples, because a round is at least two batches."""
        return 9 if self.sample_count >= 12 and self.max_length <= 8192 else 3

    def prepare_dataset(self, directory: Path) -> Path:
        """Return the path of the converted dataset, which is generated in `directory` on first use."""
        source, dataset = directory / "rows.jsonl", directory / "data"
        if not source.exists():
            directory.mkdir(parents=True, exist_ok=True)
            lines = []
            for seed in range(self.sample_count):
                record = {"messages": self.generate_messages(seed)}
                for kind, generate_media in self.media_generators.items():
                    suffix, content = generate_media(seed)
                    record[kind] = f"{seed}.{suffix}"
                    (directory / record[kind]).write_bytes(content)
                lines.append(json.dumps(record))
            source.write_text("\n".join(lines))
        if not (dataset / ".nv-meta").exists():
            convert_records([source], dataset, split=(1, 0, 0), overwrite=True)
        return dataset

    def make_settings(self, dataset: Path, packing: bool = False) -> dict[str, object]:
        """Return the content of a config file for `dataset`."""
        model = {
            key: get_checkpoint(value) if key.endswith("checkpoint") else value for key, value in self.model.items()
        }
        return {
            "model": model,
            "data": {
                "path": str(dataset),
                "batch_size": self.packed_batch_size if packing else self.batch_size,
                "workers": 1,
                "shuffle_buffer": 16,
            },
            "sequence": {"max_length": self.max_length, "packing": packing},
            "batch_format": "transformers" if model.get("type") == "transformers" else "megatron",
        }


LLAVA = {"type": "llava_avlm", "checkpoint": "llava15", "audio_checkpoint": "whisper"}
QWEN = {"type": "qwen2_vl", "checkpoint": "qwen2vl"}
OLMOCR = {**QWEN, "image_scale": 0.5, "image_longest_side": [900, 1100], "train_after_stop": True}
ULTRAVOX = {"type": "ultravox", "checkpoint": "llama3", "audio_checkpoint": "whisper"}
VILA = {"type": "vila", "checkpoint": "qwen2vl", "vision_checkpoint": "siglip"}
VIDEOLLM = {"type": "videollm_online", "checkpoint": "llama3"}

WORKLOADS = {
    "llava-photo-speech": Workload(LLAVA, 192, {"image": generate_photo, "audio": generate_speech}, target_ratio=3.5),
    "llava-photo": Workload(LLAVA, 192, {"image": generate_photo}),
    "llava-thumbnail-speech": Workload(LLAVA, 192, {"image": generate_thumbnail, "audio": generate_speech}),
    "llava-12mp": Workload(LLAVA, 16, {"image": generate_large_photo}, batch_size=4),
    "llava-12mp-scaled": Workload(
        {**LLAVA, "scaled_jpeg_decoding": True}, 16, {"image": generate_large_photo}, batch_size=4, target_ratio=8
    ),
    "llava-10min-audio": Workload(LLAVA, 6, {"audio": generate_long_speech}, batch_size=1, max_length=32768),
    "qwen-photo": Workload(QWEN, 192, {"image": generate_photo}, target_ratio=6),
    "qwen3-photo": Workload({**QWEN, "checkpoint": "qwen3vl"}, 192, {"image": generate_photo}, target_ratio=6),
    "qwen-thumbnail": Workload(QWEN, 192, {"image": generate_thumbnail}),
    "qwen-12mp": Workload(QWEN, 16, {"image": generate_large_photo}, batch_size=1, max_length=16384),
    "qwen-video": Workload(QWEN, 12, {"video": generate_video}, batch_size=2, target_ratio=3),
    "qwen-long-video": Workload(
        {**QWEN, "max_frames": 32},
        4,
        {"video": partial(generate_video, seconds=300)},
        batch_size=1,
        max_length=8192,
        target_ratio=3,
    ),
    "qwen-short-text": Workload(QWEN, 192),
    "qwen-200-turns": Workload(
        QWEN,
        48,
        generate_messages=partial(generate_chat, turn_count=200),
        packed_batch_size=8,
        max_length=8192,
        target_ratio=3,
        has_long_text=True,
    ),
    "olmocr-page": Workload(OLMOCR, 32, {"image": generate_page}, batch_size=4, target_ratio=4),
    "ultravox-speech": Workload(ULTRAVOX, 192, {"audio": generate_speech}, target_ratio=1.6),
    "ultravox-10min": Workload(ULTRAVOX, 6, {"audio": generate_long_speech}, batch_size=1),
    "vila-photo": Workload(VILA, 192, {"image": generate_photo}),
    "vila-video": Workload(VILA, 12, {"video": generate_video}, batch_size=2, max_length=8192, target_ratio=3),
    "stream-120-frames": Workload(
        VIDEOLLM,
        4,
        {"video": partial(generate_video, seconds=60)},
        partial(generate_stream, frame_count=120),
        batch_size=1,
        target_ratio=3,
    ),
    "transformers-photo": Workload({"type": "transformers", "checkpoint": "llava15"}, 192, {"image": generate_photo}),
}
