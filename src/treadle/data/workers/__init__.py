"""Worker processes, the shared memory that their batches cross in, and the choice of how many."""
