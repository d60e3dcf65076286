"""The benchmarks behind docs/performance.md. Run each from the project's root: `python -m tools.experiments.NAME`."""
