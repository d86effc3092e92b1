"""Numerical routines on arrays, independent of the store."""
