"""The basin study."""
