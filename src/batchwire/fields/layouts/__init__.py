"""The ways in which a key's values lie in memory: fixed, ragged, sound, runs, encoded and object."""
