import os
from dataclasses import replace

os.environ["HF_HUB_OFFLINE"] = "1"
os.environ.setdefault("OMP_NUM_THREADS", "1")

import pytest
from hypothesis import HealthCheck, settings

pytest_plugins = ["tests.support.ray_cluster"]

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


@pytest.fixture(autouse=True, scope="session")
def build_each_model_once():
    """Loading a real tokenizer takes seconds, and most configs of the tests differ only outside their model section."""
    from energon_mm.models.registry import load_model_type
    from energon_mm.pipeline import pipeline

    specs = {}

    def build(options):
        if (key := options.model_dump_json()) not in specs:
            specs[key] = load_model_type(options.type).build(options)
        return specs[key]

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(pipeline, "load_model_type", lambda name: replace(load_model_type(name), build=build))
        yield


def pytest_addoption(parser):
    parser.addoption("--all-layouts", action="store_true", help="train each network both with and without packing")
