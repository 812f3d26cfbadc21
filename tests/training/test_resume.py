"""Continuing a Megatron run with another data-parallel size or blend."""

import json
import re

import pytest
from transformers import AutoTokenizer

from tests.support.builders import write_dataset
from tests.support.loaders import make_text_records, write_blend
from tests.support.networks import save_network
from tests.support.training import run_train, write_training_config

pytestmark = pytest.mark.slow


def test_a_run_saved_at_dp2_continues_at_dp1_and_dp4_and_with_another_blend(tmp_path):
    options = save_network("qwen2", tmp_path / "checkpoint")
    config_path = write_training_config(tmp_path, options, make_text_records(24), batch_size=1)
    tokenizer = AutoTokenizer.from_pretrained(options["checkpoint"])

    def train(flags, rank_count):
        run = run_train(config_path, f"--global-batch-size 4 --train-iters 6 {flags}", rank_count)
        labels = [step["labels"] for rank in range(rank_count) for step in run.read_events(rank, "train")]
        return [int(number) for number in re.findall(r"#(\d+)#", "".join(tokenizer.batch_decode(labels)))]

    before = train(f"--save {tmp_path}/dp2 --train-iters 2", 2)
    assert len(before) == 8
    for rank_count in (1, 4):
        assert sorted(before + train(f"--load {tmp_path}/dp2", rank_count)) == list(range(24))

    added_path = write_dataset(tmp_path / "added", make_text_records(24, 100))
    config = json.loads(config_path.read_text())
    config["data"]["path"] = str(write_blend(tmp_path, (added_path, 1), (tmp_path / "data/shards", 1)))
    config_path.write_text(json.dumps(config))
    refused = run_train(config_path, f"--global-batch-size 4 --train-iters 6 --load {tmp_path}/dp2", expected_status=2)
    assert f"{added_path} was added), which needs --energon-mm-allow-blend-change" in refused.log
    after = train(f"--load {tmp_path}/dp2 --energon-mm-allow-blend-change", 1)
    assert len({*before, *after}) == 24 and min(after) < 100 <= max(after)
