import subprocess
import sys

import pytest

from energon_mm.data.state.schema import STATE_VERSION
from tests.support.builders import make_chat, write_config, write_dataset

pytestmark = pytest.mark.slow

# Another process signals the workers, as torchrun does.
PROGRAM = """
import multiprocessing, subprocess, sys
from energon_mm import build_loader, load_config
loader = build_loader(load_config(sys.argv[1]))
batches = iter(loader)
next(batches)
for name in ("TERM", "INT"):
    (worker,) = multiprocessing.active_children()
    subprocess.run(f"kill -{name} {worker.pid}", shell=True, check=True)
    for _ in range(5):
        next(batches)
print(loader.save_state()["format_version"])
worker.terminate()
worker.join()
"""


def test_workers_outlive_a_signal_to_the_job_but_not_one_from_their_parent(tmp_path):
    data = {"path": write_dataset(tmp_path, [make_chat("Q", "A")] * 4), "workers": 1}
    config_path = write_config(tmp_path, checkpoint="qwen25vl_bytes", data=data)
    result = subprocess.run([sys.executable, "-c", PROGRAM, config_path], capture_output=True, text=True, timeout=120)
    assert result.stdout == f"{STATE_VERSION}\n" and "KeyboardInterrupt" not in result.stderr, result.stderr
