"""A CSV, TSV or Parquet file as a dataset."""
