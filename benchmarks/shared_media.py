"""The cost of many questions about few videos: python -m benchmarks.shared_media [ROW_COUNT] [VIDEO_COUNT]"""

import json
import sys
import tempfile
from pathlib import Path

import psutil
from megatron.energon import WorkerConfig

from benchmarks.shards import print_duration
from benchmarks.workloads import generate_chat
from energon_mm.data.conversion.convert import convert_records
from energon_mm.data.energon_internals import open_sample_reader
from energon_mm.data.sample_reader import read_sample
from energon_mm.data.sources import open_split
from synthetic.media import encode_video, generate_panning_frames

RANGE_BYTES, SAMPLE_COUNT = 100_000, 200


def write_source(directory: Path, row_count: int, video_count: int) -> Path:
    video = encode_video(generate_panning_frames(300, 640, 360), crf="10", preset="ultrafast")
    for index in range(video_count):
        (directory / f"{index}.mp4").write_bytes(video)
    messages = generate_chat(0)
    with (source := directory / "rows.jsonl").open("w") as file:
        for index in range(row_count):
            print(json.dumps({"messages": messages, "video": f"{index % video_count}.mp4"}), file=file)
    return source


def count_bytes(directory: Path, pattern: str) -> int:
    return sum(path.stat().st_size for path in directory.glob(pattern))


def read_ranges(dataset: Path) -> float:
    """Read `RANGE_BYTES` from the middle of some samples' videos, and return the mean bytes read for a sample."""
    (source,) = open_split(str(dataset), "train", WorkerConfig.default_worker_config(0), shuffle=False).datasets
    sample_count, start_bytes = min(SAMPLE_COUNT, len(source.dataset)), psutil.Process().io_counters().read_chars
    with open_sample_reader(source.dataset) as read, print_duration(f"{sample_count} samples, one range each"):
        for index in range(sample_count):
            (video,) = read_sample(source.dataset.load_sample(read(index)))[0].iter_all_media()
            video.content.read_range(len(video.content) // 2, RANGE_BYTES)
    return (psutil.Process().io_counters().read_chars - start_bytes) / sample_count


def main(row_count: int = 20_000, video_count: int = 100) -> None:
    with tempfile.TemporaryDirectory() as name:
        source, dataset = write_source(Path(name), row_count, video_count), Path(name, "dataset")
        video_bytes = count_bytes(Path(name), "0.mp4")
        print(f"{row_count:,} rows, {video_count:,} videos of {video_bytes / 1e6:.1f} MB")
        with print_duration("convert"):
            convert_records([source], dataset, split=(1, 0, 0))
        print(f"  shards: {count_bytes(dataset, '*.tar') / 1e6:,.0f} MB")
        print(f"  archives: {count_bytes(dataset, '*.bin') / 1e6:,.0f} MB")
        print(f"  a copy for each row would take: {row_count * video_bytes / 1e6:,.0f} MB")
        print(f"  read for a range of {RANGE_BYTES / 1e3:.0f} kB: {read_ranges(dataset) / 1e3:,.0f} kB")


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
