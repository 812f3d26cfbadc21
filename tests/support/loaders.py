"""Datasets of numbered records, and loaders for them."""

import io
import re
from itertools import islice

import torch
import yaml

from energon_mm import build_loader
from synthetic.media import encode_image, generate_photo
from tests.support.builders import get_encoder, make_chat, make_config, make_jpeg

_PNG = encode_image(generate_photo(90, 90), "PNG")
# The header is valid, so only decoding detects the corruption.
UNDECODABLE_PNG = _PNG[:200] + bytes(300) + _PNG[500:]
PACKED = {"packing": True, "max_length": 256}


def make_numbered_records(count, first=0, bad=()):
    """Return records whose answer is `#NUMBER#`. Odd numbers in `bad` are undecodable, and even ones overlong."""

    def make_record(number):
        answer = f"#{number}#"
        if number in bad:
            return make_chat("Q", answer, image=UNDECODABLE_PNG) if number % 2 else make_chat("Q " * 5000, answer)
        image = make_jpeg(60 + number % 5 * 40, 90, number % 11) if number % 3 else None
        return make_chat("Q " * (number % 7), answer, image=image)

    return [make_record(number) for number in range(first, first + count)]


def get_record_numbers(batches):
    text = "".join(get_encoder().tokenizer.decode(batch["labels"][batch["labels"] >= 0]) for batch in batches)
    return [int(number) for number in re.findall(r"#(\d+)#", text)]


def build_test_loader(path, split="train", sequence=None, rank=0, world_size=1, **data):
    config = make_config(data={"path": path, "batch_size": 3, **data}, sequence=sequence)
    return build_loader(config, split, rank, world_size, encoder=get_encoder(sequence=sequence))


def write_blend(directory, *weighted_paths):
    return write_recipe(directory, [{"path": path, "weight": weight} for path, weight in weighted_paths])


def write_recipe(directory, entries, split="train"):
    kind = "blend_epochized" if "repetitions" in entries[0] else "blend"
    entries = [{**entry, "path": str(entry["path"])} for entry in entries]
    recipe = {"__module__": "megatron.energon", "__class__": "Recipe", "splits": {split: {kind: entries}}}
    (recipe_path := directory / "blend.yaml").write_text(yaml.safe_dump(recipe))
    return recipe_path


def save_and_load(state):
    torch.save(state, buffer := io.BytesIO())
    return torch.load(io.BytesIO(buffer.getvalue()), weights_only=True)


def make_text_records(count, first=0, padding=0):
    """Return numbered records without media. `padding` adds that many bytes to each, in an unused field."""
    return [make_chat("Q " * (number % 5), f"#{number}#", note="x" * padding) for number in range(first, first + count)]


def save_state_after(step_count, path, split="train", **options):
    with build_test_loader(path, split, **options) as loader:
        list(islice(loader, step_count))
        return save_and_load(loader.save_state())


def read_after_restore(state, path, split="train", **options):
    """Restore `state`, and return the record numbers of the next two batches."""
    with build_test_loader(path, split, **options) as loader:
        loader.restore_state(state)
        return get_record_numbers(islice(loader, 2))
