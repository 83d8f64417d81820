"""Checks a list of stages against a schema, and turns it into steps."""
