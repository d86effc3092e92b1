"""The difference between two stores of the same prompts, such as those of a model and its fine-tune."""
