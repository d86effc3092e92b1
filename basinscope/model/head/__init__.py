"""The final norm and the output head of a model, loaded and run without its blocks."""
