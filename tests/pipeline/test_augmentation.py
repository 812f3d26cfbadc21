import random
from itertools import islice

import numpy as np
import pytest
import torch
import yaml
from megatron.energon import WorkerConfig, get_loader, get_train_dataset, get_val_dataset
from PIL import Image, ImageOps

from energon_mm import ConfigError, MultimodalTaskEncoder, build_loader, load_config
from energon_mm.core.conversation import Box, Conversation, Media, Turn
from synthetic.media import encode_image, generate_photo
from tests.support.builders import (
    assert_tensors_equal,
    get_encoder,
    get_features,
    make_chat,
    make_config_dict,
    make_jpeg,
    make_wav,
    write_dataset,
)
from tests.support.loaders import save_and_load


def crop_randomly(image):
    """Draws from all three global generators."""
    left, top = random.randrange(60), np.random.randint(60)
    return image.crop((left, top, image.width - int(torch.randint(60, ())), image.height))


def build_encoder(model_type="qwen2_vl", data=None, sequence=None, **functions):
    return MultimodalTaskEncoder(
        load_config(make_config_dict(model_type, data, sequence) | {"augmentation": functions})
    )


@pytest.fixture(scope="module")
def dataset(tmp_path_factory):
    records = [make_chat("Q", "A", image=make_jpeg(200, 160))] * 8
    return write_dataset(tmp_path_factory.mktemp("augmentation"), records, split=(1, 1, 0))


def get_pixels(batches):
    return [get_features(batch, "images")["pixel_values"].clone() for batch in batches]


@pytest.mark.parametrize(("workers", "sequence"), [(0, {}), (2, {"packing": True, "max_length": 256})])
def test_an_augmented_stream_resumes_exactly(dataset, workers, sequence):
    encoder = build_encoder(data={"path": dataset, "workers": workers}, sequence=sequence, image=crop_randomly)
    with build_loader(encoder.config, encoder=encoder) as loader:
        batches = iter(loader)
        list(islice(batches, 3))
        state = save_and_load(loader.save_state())
        expected = get_pixels(islice(batches, 8))
    with build_loader(encoder.config, encoder=encoder) as loader:
        loader.restore_state(state)
        assert_tensors_equal(get_pixels(islice(loader, 8)), expected)
    assert len({pixels.sum().item() for pixels in expected}) == 8


def test_ranks_draw_different_augmentations_and_keep_the_callers_random_state(dataset):
    encoder = build_encoder(data={"path": dataset}, image=crop_randomly)
    sums, random_state = set(), random.getstate()
    for rank in range(2):
        with build_loader(encoder.config, rank=rank, world_size=2, encoder=encoder) as loader:
            sums.add(get_pixels(islice(loader, 1))[0].sum().item())
    assert len(sums) == 2
    assert random.getstate() == random_state


def test_only_the_train_split_is_augmented_also_under_plain_energon(dataset):
    encoder = build_encoder(data={"path": dataset}, image=ImageOps.mirror)
    photo = Image.open(dataset.parent / "0.bin")
    original, mirrored = get_pixels(
        get_encoder().encode_records([make_chat("Q", "A", image=image)]) for image in (photo, ImageOps.mirror(photo))
    )
    settings = {"task_encoder": encoder, "batch_size": 1, "worker_config": WorkerConfig.default_worker_config(0)}
    train = get_train_dataset(dataset, shuffle_buffer_size=None, max_samples_per_sequence=None, **settings)
    val = get_val_dataset(dataset, **settings)
    assert_tensors_equal(get_pixels(islice(get_loader(train), 1)), [mirrored])
    assert_tensors_equal(get_pixels(islice(get_loader(val), 1)), [original])
    with build_loader(encoder.config, "val", encoder=encoder) as loader:
        assert_tensors_equal(get_pixels(islice(loader, 1)), [original])
    assert_tensors_equal(get_pixels([encoder.encode_records([make_chat("Q", "A", image=photo)])]), [original])


def test_the_function_gets_the_rotated_image_and_it_is_not_rotated_again():
    exif = Image.Exif()
    exif[0x0112] = 6
    media = Media("image", "a.jpg", encode_image(generate_photo(120, 60), exif=exif))
    conversation = Conversation((Turn("user", (media,)), Turn("assistant", ("A",), learn=True)))
    sizes = []
    pipeline = build_encoder(image=lambda image: sizes.append(image.size) or image).pipeline
    items = [pipeline.load(pipeline.plan(version)).items for version in (pipeline.augment(conversation), conversation)]
    assert sizes == [(60, 120)]
    assert_tensors_equal(*items)


def test_an_image_with_boxes_is_not_augmented():
    media = Media("image", "a.jpg", make_jpeg())
    conversation = Conversation((Turn("user", (media,)),), boxes=(Box(0, (0.1, 0.2)),))
    assert build_encoder(image=ImageOps.mirror).pipeline.augment(conversation).list_input_media() == [media]


def test_a_function_in_a_file_beside_the_config_may_change_the_duration(tmp_path):
    (tmp_path / "augment.py").write_text("def halve(waveform, sample_rate):\n    return waveform[:sample_rate]\n")
    dataset = write_dataset(tmp_path / "data", [make_chat("Q", "A", audio=make_wav(2.0))])
    settings = make_config_dict("ultravox", {"path": dataset}) | {"augmentation": {"audio": "augment.py:halve"}}
    (tmp_path / "config.yaml").write_text(yaml.safe_dump(settings))
    expected = get_encoder("ultravox").encode_records([make_chat("Q", "A", audio=make_wav(1.0))])
    with build_loader(load_config(tmp_path / "config.yaml")) as loader:
        assert_tensors_equal(next(iter(loader))["input_ids"], expected["input_ids"])


@pytest.mark.parametrize("reference", ["missing.py:flip", "PIL.ImageOps:missing", "no_such_module:flip", "math:pi"])
def test_a_function_that_cannot_be_loaded_is_refused_at_start_up(reference):
    with pytest.raises(ConfigError, match=r"augmentation\.image.*FILE\.py:NAME or MODULE:NAME"):
        build_encoder(image=reference)


def test_a_result_of_the_wrong_type_stops_the_run(dataset):
    encoder = build_encoder(data={"path": dataset}, image=np.asarray)
    with build_loader(encoder.config, encoder=encoder) as loader, pytest.raises(Exception, match="return a PIL image"):
        next(iter(loader))
