"""Errors, results, layer names, progress and the Dask client. Every other package may import it."""
