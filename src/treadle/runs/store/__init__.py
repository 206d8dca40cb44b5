"""A run at a URL. It is written to a folder on this machine, and a thread uploads it."""
