"""Public operations on a store that need no model."""
