"""Runs a plan: prefetching, memory, and the transfer to a device."""
