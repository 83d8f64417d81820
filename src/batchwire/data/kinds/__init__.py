"""Each kind of field: its arguments, and how its values are checked and encoded."""
