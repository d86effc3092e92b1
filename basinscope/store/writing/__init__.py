"""Crash-safe writing of a store, one window of prompts at a time."""
