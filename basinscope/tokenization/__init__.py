"""Converts prompts to a token table, and locates token names in them, for capture and injection alike."""
