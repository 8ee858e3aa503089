"""Run one with `python -m benchmarks.NAME`. Each prints ratios that it measured in one run."""
