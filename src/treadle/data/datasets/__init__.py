"""Treadle's own datasets: arrays, streams, lines of text, images, tables and packs."""
