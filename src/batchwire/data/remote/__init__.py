"""Packed datasets at a URL: reading them through a local cache, and writing them."""
