"""How a Loader reads each kind of dataset: which batches to make, in what order, and in which process."""
