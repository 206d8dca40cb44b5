"""Worker processes: starting them, choosing how many, and sending their batches back through shared memory."""
