"""Mistakes that cost next to nothing to notice. `fit` warns of them as a run starts, and `check` lists them."""
