"""Sources for the formats of other tools, read in place where the format allows it."""
