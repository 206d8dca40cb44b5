"""Measurements, as ratios from one interleaved run. `make bench` runs them all."""
