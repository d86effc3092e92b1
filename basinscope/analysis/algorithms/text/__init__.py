"""Algorithms on the texts of prompts."""
