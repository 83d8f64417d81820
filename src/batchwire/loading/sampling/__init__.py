"""Which samples come when: orders, sharding, resuming, and the agreement of ranks."""
