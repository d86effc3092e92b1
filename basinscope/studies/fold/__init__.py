"""The fold study."""
