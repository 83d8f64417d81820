"""The kernel decorators, raw memory, and helpers for vectors."""
