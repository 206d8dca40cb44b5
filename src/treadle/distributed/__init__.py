"""Training on several ranks: process groups, the messages between ranks, and sharded tensors."""
