"""The sharded tensors of a checkpoint in format 3, which are in a folder beside it."""
