"""Datasets: their fields, the writer, and one module for each kind of source."""
