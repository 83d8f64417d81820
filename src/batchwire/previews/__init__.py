"""Contact sheets of datasets and batches."""
