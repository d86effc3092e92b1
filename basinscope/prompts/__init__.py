"""Prompt file readers, the prompt table and row selection. Needs no torch."""
