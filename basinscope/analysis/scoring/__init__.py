"""Applies a saved fit to the vectors of any store of the same model."""
