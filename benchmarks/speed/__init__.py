"""The speed benchmark: `python -m benchmarks.speed`. See docs/performance.md."""
