"""The store: its format, readers and writers, and the results that it caches. Needs no torch."""
