"""Datasets that map their rows to those of others, and copy no data."""
