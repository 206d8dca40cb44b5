"""How a Loader reads each kind of dataset into batches."""
