"""What `fit` reads from: a Loader, a DataLoader or any iterable of batches."""
