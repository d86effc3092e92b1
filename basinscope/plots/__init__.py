"""A result in, a matplotlib figure out. Needs no torch."""
