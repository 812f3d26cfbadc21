"""The cost of a 10 s clip of a long recording, against a 10 s file: python -m benchmarks.clips [FORMAT...]"""

import json
import sys
import tempfile
import time
from functools import cache
from itertools import islice
from pathlib import Path

import numpy as np
import psutil
import soundfile
import torch
from megatron.energon.flavors.jsonl.jsonl_prepare import JsonlPreparator

from benchmarks.workloads import WORKLOADS
from energon_mm import MultimodalTaskEncoder, build_loader, load_config
from synthetic import media
from synthetic.recordings import repeat_tracks

CLIP_SECONDS, SAMPLE_RATE = 10, 48_000
RECORDING_SECONDS = (60, 3600)
WARM_UP_COUNT, SAMPLE_COUNT = 4, 24
#: The muxer, the codec, the frame size, and the frames between keyframes, of which x264's default is 250.
VIDEO_FORMATS = {
    "mp4": ("mp4", "libx264", (640, 360), "60"),
    "mp4-small": ("mp4", "libx264", (160, 120), "60"),
    "mp4-long-gop": ("mp4", "libx264", (640, 360), "250"),
    "mkv": ("matroska", "libx264", (640, 360), "60"),
}
#: The muxer and the codec, or None for a format that libsndfile writes.
AUDIO_FORMATS = {
    "wav": None,
    "flac": None,
    "mp3": ("mp3", "libmp3lame"),
    "opus": ("ogg", "libopus"),
    "m4a": ("ipod", "aac"),
}


@cache
def encode_tracks(name):
    """Return the muxer's name, and 10 s of each track."""
    muxer, audio_codec = AUDIO_FORMATS.get(name) or ("mp4", "aac")
    speech = media.generate_speech(CLIP_SECONDS, SAMPLE_RATE)
    audio = media.encode_audio_with_ffmpeg(speech, muxer, audio_codec, SAMPLE_RATE)
    if name in AUDIO_FORMATS:
        return muxer, [audio]
    muxer, codec, size, keyframe_interval = VIDEO_FORMATS[name]
    frames = media.generate_panning_frames(30 * CLIP_SECONDS, *size)
    return muxer, [media.encode_video(frames, 30, codec=codec, g=keyframe_interval, sc_threshold="0"), audio]


def write_recording(path, name, seconds):
    if name in VIDEO_FORMATS or AUDIO_FORMATS[name]:
        return repeat_tracks(str(path), *encode_tracks(name), seconds)
    soundfile.write(path, np.tile(media.generate_speech(CLIP_SECONDS), seconds // CLIP_SECONDS), 16_000, format=name)


def write_dataset(recording, kind, seconds, is_cold):
    """Return a dataset of clips at random times. If `is_cold`, each has its own hard link, so that no cache has it."""
    rng, lines = np.random.default_rng(0), []
    # The loader reads ahead, and must not start a second epoch.
    for index in range(4 * (WARM_UP_COUNT + SAMPLE_COUNT)):
        if is_cold:
            (path := recording.with_stem(f"{recording.stem}-{index}")).hardlink_to(recording)
        part = {"type": kind, kind: path.name if is_cold else recording.name}
        if seconds > CLIP_SECONDS:
            start = round(rng.uniform(0, seconds - CLIP_SECONDS), 2)
            part |= {f"{kind}_start": start, f"{kind}_end": start + CLIP_SECONDS}
        messages = [{"role": "user", "content": [part]}, {"role": "assistant", "content": "A scene."}]
        lines.append(f"{json.dumps({'messages': messages})}\n")
    (dataset := recording.with_name(f"{recording.stem}-{is_cold}.jsonl")).write_text("".join(lines))
    JsonlPreparator.prepare_dataset(dataset)
    return dataset


def make_config(kind, dataset):
    settings = WORKLOADS["qwen-video" if kind == "video" else "ultravox-speech"].make_settings(dataset)
    return load_config(settings | {"data": {"path": str(dataset), "batch_size": 1, "workers": 0, "shuffle_buffer": 0}})


@cache
def get_encoder(kind):
    return MultimodalTaskEncoder.from_config(make_config(kind, "unused"))


def measure_loader(kind, dataset):
    """Return the CPU seconds and the bytes read for each sample."""
    with build_loader(make_config(kind, dataset), rank=0, world_size=1, encoder=get_encoder(kind)) as loader:
        batches, counters = iter(loader), []
        for count in (WARM_UP_COUNT, SAMPLE_COUNT):
            for _ in islice(batches, count):
                pass
            counters.append((time.process_time(), psutil.Process().io_counters().read_chars))
    assert not loader.drops.dropped, loader.drops.dropped
    return np.diff(counters, axis=0)[0] / SAMPLE_COUNT


def main(*names):
    torch.set_num_threads(1)
    print("| Format | Recording | File MB | Cache | CPU ms | Ratio to a 10 s file | MB read |\n" + "|---" * 7 + "|")
    for name in names or (*VIDEO_FORMATS, *AUDIO_FORMATS):
        kind, reference_seconds = "video" if name in VIDEO_FORMATS else "audio", None
        with tempfile.TemporaryDirectory() as directory:
            for seconds in (CLIP_SECONDS, *RECORDING_SECONDS):
                write_recording(path := Path(directory, f"{seconds}.{name.partition('-')[0]}"), name, seconds)
                for is_cold in (True, False) if seconds > CLIP_SECONDS else (True,):
                    cpu_seconds, byte_count = measure_loader(kind, write_dataset(path, kind, seconds, is_cold))
                    reference_seconds = reference_seconds or cpu_seconds
                    print(
                        f"| {name} | {seconds} s | {path.stat().st_size / 1e6:.1f} | "
                        f"{'cold' if is_cold else 'repeated'} | {cpu_seconds * 1000:.1f} | "
                        f"{cpu_seconds / reference_seconds:.2f} | {byte_count / 1e6:.2f} |",
                        flush=True,
                    )


if __name__ == "__main__":
    main(*sys.argv[1:])
