"""Benchmarks. docs/performance.md has their method and the current figures."""
