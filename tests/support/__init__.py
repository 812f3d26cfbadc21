"""Builders of checkpoints, media and datasets, for the tests and the benchmarks."""
