"""The benchmark of `make bench-gpu`. Start at `__main__.py`."""
