"""The update, the loop around it, and the ways in. Start reading at `update.py`, then `loop.py`."""
