"""The storage format, and how its files are committed."""
