"""`cuda_graphs=True`. Start at `wrapper.py`. Only `cuda.py` needs a GPU."""
