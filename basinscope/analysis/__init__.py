"""A store in, a table out. Needs no torch."""
