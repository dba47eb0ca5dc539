"""Benchmarks: `python -m bench [SCENARIO...]`. Each figure is a ratio to a baseline from the same run."""
