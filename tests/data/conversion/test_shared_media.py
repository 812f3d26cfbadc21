"""Media that several rows use is stored once, and is read back in verified ranges."""

import io
import json
import os
import random
import shutil
import subprocess
from itertools import islice

import pyarrow
import pyarrow.parquet
import pytest
from megatron.energon import WorkerConfig, get_loader, get_train_dataset
from megatron.energon.epathlib import EPath

from energon_mm.core.conversation import Media
from energon_mm.core.errors import DataError
from energon_mm.core.media_options import MediaOptions
from energon_mm.data.conversion import archive_writer, convert, media_usage
from energon_mm.data.conversion.convert import convert_records
from energon_mm.data.energon_internals import open_sample_reader
from energon_mm.data.sample_files import SharedFileStore
from energon_mm.data.sample_reader import read_sample
from energon_mm.data.sources import EmptySplitError, open_split
from energon_mm.formats.files import LocalFile
from energon_mm.formats.shared_files import append_shared_file, open_shared_file
from synthetic.media import encode_image, encode_video, generate_panning_frames, generate_photo
from tests.support.builders import assert_tensors_equal, get_encoder, make_chat, make_jpeg, make_wav
from tests.support.conversion import read_files, write_records
from tests.support.loaders import build_test_loader, get_record_numbers, write_blend

PHOTO = encode_image(generate_photo(160, 120), "PNG")


@pytest.fixture(autouse=True)
def use_small_chunks(monkeypatch):
    monkeypatch.setattr(convert, "_MAX_CHUNK_ROWS", 20)


def convert_rows(directory, records, files, name="out", **options):
    for file_name, data in files.items():
        (directory / file_name).write_bytes(data)
    options = {"split": (1, 0, 0), "workers": 1, **options}
    return convert_records([write_records(directory, records)], directory / name, **options)


def count_copies(dataset, data):
    return sum(content.count(data) for content in read_files(dataset).values())


def read_stored_media(dataset):
    """Return the content of each sample's files by its index in the source."""
    contents = {}
    for split in ("train", "val", "test"):
        try:
            (source,) = open_split(str(dataset), split, WorkerConfig.default_worker_config(0), False).datasets
        except EmptySplitError:
            continue
        with open_sample_reader(source.dataset) as read:
            for sample in map(source.dataset.load_sample, map(read, range(len(source.dataset)))):
                media = read_sample(sample)[0].iter_all_media()
                contents[int(sample.__key__)] = [file.data for item in media for file in item.frames or [item]]
    return contents


@pytest.fixture
def count_read_bytes(tmp_path, monkeypatch):
    """Return a function that gives the bytes that all processes have read from local media files."""
    read_range, log = LocalFile.read_range, tmp_path / "reads.log"

    def read_and_log(file, offset, size):
        data = read_range(file, offset, size)
        with log.open("a") as log_file:
            print(len(data), file=log_file)
        return data

    monkeypatch.setattr(LocalFile, "read_range", read_and_log)
    return lambda: sum(map(int, log.read_text().split()))


@pytest.mark.parametrize("kind", ["video", "audio", "image"])
def test_a_file_of_200_rows_is_stored_once_and_not_read_for_each(tmp_path, count_read_bytes, kind):
    data = {"video": encode_video(generate_panning_frames(30)), "audio": make_wav(), "image": PHOTO}[kind]
    records = [make_chat("Q", index, **{kind: "media.bin"}) for index in range(200)]
    result = convert_rows(tmp_path, records, {"media.bin": data}, split=(8, 1, 1), workers=2)
    assert result.shared_file_count == 1 and count_copies(tmp_path / "out", data) == 1
    # The first attempt copies a small file until the copies are worth sharing.
    assert count_read_bytes() <= 6 * (len(data) + media_usage._MIN_SAVED_BYTES)
    assert read_stored_media(tmp_path / "out") == {index: [data] for index in range(200)}


def test_equal_bytes_in_parquet_rows_are_stored_once(tmp_path):
    # These differ in a byte that the approximate key does not sample.
    similar = make_wav()[:101] + bytes([make_wav()[101] ^ 1]) + make_wav()[102:]
    contents = [similar if index == 30 else make_wav() for index in range(50)]
    rows = [{"audio": {"bytes": data, "path": f"{index}.wav"}, "text": "A"} for index, data in enumerate(contents)]
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), tmp_path / "rows.parquet")
    assert convert_records([tmp_path / "rows.parquet"], tmp_path / "out", workers=1).shared_file_count == 1
    assert count_copies(tmp_path / "out", make_wav()) == 1
    assert read_stored_media(tmp_path / "out") == {index: [data] for index, data in enumerate(contents)}


@pytest.mark.parametrize("seed", range(4))
def test_random_rows_read_back_and_do_not_depend_on_the_worker_count(tmp_path, monkeypatch, seed):
    monkeypatch.setattr(archive_writer, "_ARCHIVE_BYTES", 100_000)
    generator = random.Random(seed)
    files = {f"{index}.png": encode_image(generate_photo(160, 120, index), "PNG") for index in range(30)}
    names = [generator.choices(list(files), k=generator.choice([0, 0, 0, 1, 3])) for _ in range(70)]
    records = [make_chat("Q", "A", **{generator.choice(["images", "video"]): row} if row else {}) for row in names]
    records = [{**record, "video": [record["video"]]} if "video" in record else record for record in records]
    convert_rows(tmp_path, records, files, split=(8, 1, 1))
    convert_rows(tmp_path, records, {}, "other", split=(8, 1, 1), workers=3)
    assert read_files(tmp_path / "out") == read_files(tmp_path / "other")
    assert read_stored_media(tmp_path / "out") == {i: [files[name] for name in row] for i, row in enumerate(names)}
    archives = [path.read_bytes() for path in (tmp_path / "out").glob("media-*.bin")]
    assert len(archives) > 1
    for name, data in files.items():
        row_count = sum(name in row for row in names)
        assert count_copies(tmp_path / "out", data) == min(row_count, 1)
        assert any(data in archive for archive in archives) == (row_count > 1)


def test_a_dataset_without_shared_media_is_written_in_one_pass(tmp_path, capsys):
    files = {f"{index}.wav": make_wav(seed=index) for index in range(3)} | {"icon.jpg": make_jpeg(16, 16)}
    records = [make_chat("Q", "A", audio=f"{index}.wav", image="icon.jpg") for index in range(3)]
    assert convert_rows(tmp_path, records, files).shared_file_count == 0
    assert "Finding shared media" not in capsys.readouterr().err and not list(tmp_path.glob("out/media-*"))


def test_a_large_file_of_one_row_is_stored_outside_the_shard(tmp_path, monkeypatch):
    monkeypatch.setattr(media_usage, "_LARGE_FILE_BYTES", 50_000)
    files = {"short.wav": make_wav(1.0), "long.wav": make_wav(2.0)}
    convert_rows(tmp_path, [make_chat("Q", "A", audio=name) for name in files], files)
    archive = (tmp_path / "out/media-000000.bin").read_bytes()
    assert files["long.wav"] in archive and files["short.wav"] not in archive


@pytest.mark.parametrize(("options", "expected"), [({}, False), ({"fps": 1}, False), ({"end_seconds": 1}, True)])
def test_a_file_of_one_row_is_shared_if_it_is_a_clip(options, expected):
    counter = media_usage.UsageCounter(is_exact=True)
    counter.add_row(0, [Media("video", "a.mp4", bytes(100_000), options=MediaOptions(**options))])
    assert counter.has_shared_file == expected


def test_each_row_of_a_broken_shared_file_is_rejected(tmp_path):
    records = [make_chat("Q", "A", **{kind: "speech.wav"}) for kind in ("image", "audio", "image", "audio")]
    records += [make_chat("Q", "A", video="broken.mp4")] * 2
    result = convert_rows(tmp_path, records, {"speech.wav": make_wav(), "broken.mp4": b"x" * 50_000})
    rejects = [json.loads(line) for line in (tmp_path / "out/rejects.jsonl").read_text().splitlines()]
    assert [(reject["row"], reject["message"].split(":")[0]) for reject in rejects] == [
        (1, "speech.wav"),
        (3, "speech.wav"),
        (5, "broken.mp4"),
        (6, "broken.mp4"),
    ]
    assert result.sample_counts.total() == 2 and count_copies(tmp_path / "out", b"x" * 50_000) == 0


def test_a_pipe_loses_no_rows(tmp_path):
    (tmp_path / "photo.png").write_bytes(PHOTO)
    os.mkfifo(pipe := tmp_path / "rows.jsonl")
    text = f"{json.dumps(make_chat('Q', 'A', image='photo.png'))}\n" * 50
    with subprocess.Popen(["sh", "-c", 'printf %s "$0" > "$1"', text, pipe]):
        convert_records([pipe], tmp_path / "out", workers=1)
    assert read_stored_media(tmp_path / "out") == {index: [PHOTO] for index in range(50)}


def test_overwrite_removes_the_old_archives(tmp_path):
    convert_rows(tmp_path, [make_chat("Q", "A", image="photo.png")] * 2, {"photo.png": PHOTO})
    assert (tmp_path / "out/media-000000.bin").exists()
    convert_rows(tmp_path, [make_chat("Q", "A")], {}, overwrite=True)
    assert not list(tmp_path.glob("out/media-*"))


def write_numbered_dataset(directory, first, photo):
    directory.mkdir()
    records = [make_chat("Q", f"#{number}#", image="photo.png") for number in range(first, first + 6)]
    assert convert_rows(directory, records, {"photo.png": photo}).shared_file_count == 1
    (directory / "photo.png").unlink()
    return directory / "out"


@pytest.mark.slow
def test_moved_datasets_load_in_a_blend_with_plain_energon(tmp_path):
    photos = [PHOTO, encode_image(generate_photo(160, 120, seed=1), "PNG")]
    paths = [write_numbered_dataset(tmp_path / str(index), 10 * index, photos[index]) for index in range(2)]
    blend = write_blend(tmp_path, (paths[0], 1), (shutil.move(paths[1], tmp_path / "moved"), 1))
    dataset = get_train_dataset(
        str(blend),
        worker_config=WorkerConfig.default_worker_config(1),
        batch_size=1,
        shuffle_buffer_size=4,
        max_samples_per_sequence=None,
        task_encoder=get_encoder(),
    )
    numbers = []
    with get_loader(dataset) as loader:
        for batch in islice(loader, 16):
            numbers += get_record_numbers([batch])
            expected = get_encoder().encode_records([make_chat("Q", "A", image=photos[numbers[-1] // 10])])
            assert_tensors_equal(batch["modality_inputs"], expected["modality_inputs"])
    assert {number // 10 for number in numbers} == {0, 1}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("damage", "problem"),
    [
        (lambda path: path.unlink(), "is missing"),
        (lambda path: os.truncate(path, 1000), "ends before byte"),
        (lambda path: path.write_bytes(path.read_bytes().replace(PHOTO[5000:5009], bytes(9))), "changed"),
    ],
)
def test_a_damaged_archive_stops_the_loader(tmp_path, damage, problem):
    dataset = write_numbered_dataset(tmp_path / "source", 0, PHOTO)
    damage(dataset / "media-000000.bin")
    with pytest.raises(DataError, match=f"media-000000.bin, .*{problem}"), build_test_loader(dataset) as loader:
        next(iter(loader))


@pytest.mark.slow
def test_a_clip_is_validated_and_loaded_without_the_rest_of_its_file(tmp_path, monkeypatch):
    video = encode_video(generate_panning_frames(900, 160, 128), qp="0", g="10", preset="ultrafast")

    def make_record(reference, start):
        part = {"type": "video", "video": reference, "video_start": start, "video_end": start + 2}
        return make_chat([part, {"type": "text", "text": "Q"}], "A")

    result = convert_rows(tmp_path, [make_record("long.mp4", start) for start in (40, 500)], {"long.mp4": video})
    assert result.sample_counts.total() == 1 and result.reject_counts.total() == 1
    read_file_range, sizes = SharedFileStore.read_file_range, []

    def read_and_count(store, name, offset, size):
        sizes.append(size)
        return read_file_range(store, name, offset, size)

    monkeypatch.setattr(SharedFileStore, "read_file_range", read_and_count)
    with build_test_loader(tmp_path / "out", batch_size=1, workers=0) as loader:
        batch = next(iter(loader))
    assert 0 < sum(sizes) < len(video) / 3
    expected = get_encoder().encode_records([make_record(video, 40)])
    assert_tensors_equal(batch["modality_inputs"], expected["modality_inputs"])


class MemoryDirectory:
    def __init__(self, data):
        self.data, self.read_byte_count = data, 0

    def read_file_range(self, name, offset, size):
        self.read_byte_count += size
        return self.data[offset : offset + size]


@pytest.mark.parametrize("size", [1, 65_535, 65_536, 65_537, 9_000_000])
def test_any_range_is_read_without_the_rest_and_any_changed_byte_in_it_is_detected(size):
    generator, archive = random.Random(size), io.BytesIO()
    append_shared_file(archive, "media-000000.bin", b"first")
    start = archive.tell()
    reference = append_shared_file(archive, "media-000000.bin", data := generator.randbytes(size))
    for _ in range(20):
        offset, length = generator.randrange(size), generator.randrange(1, 200_000)
        file = open_shared_file(reference, directory := MemoryDirectory(archive.getvalue()))
        assert file.read_range(offset, length) == data[offset : offset + length] and file.read_range(size, 1) == b""
        assert directory.read_byte_count < length + 140_000
        damaged = bytearray(archive.getvalue())
        damaged[start + generator.randrange(offset, min(size, offset + length))] ^= 1
        with pytest.raises(DataError, match="changed"):
            open_shared_file(reference, MemoryDirectory(damaged)).read_range(offset, length)


def test_the_archive_of_another_dataset_is_detected_in_a_range():
    archives = [io.BytesIO(), io.BytesIO()]
    reference, _ = (append_shared_file(archives[i], "media-000000.bin", bytes([i]) * 200_000) for i in range(2))
    with pytest.raises(DataError, match="changed"):
        open_shared_file(reference, MemoryDirectory(archives[1].getvalue())).read_range(0, 10)


def test_the_store_of_a_sample_returns_a_whole_file(tmp_path):
    with (tmp_path / "media-000000.bin").open("wb") as archive:
        reference = append_shared_file(archive, "media-000000.bin", PHOTO)
    assert SharedFileStore(EPath(tmp_path)).get(reference, {}) == PHOTO
