"""Runs prompts through a model, and writes its activations to a store."""
