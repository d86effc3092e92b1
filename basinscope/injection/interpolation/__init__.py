"""Methods that inject activations interpolated between two stored prompts."""
