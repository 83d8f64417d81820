"""The four ways in which a key's values lie in memory: fixed, ragged, encoded and object."""
