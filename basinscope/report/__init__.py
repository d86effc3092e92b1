"""A store's results as one HTML page. Needs no torch."""
