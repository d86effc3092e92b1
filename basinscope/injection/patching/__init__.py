"""Reading and patching activations: the logit lens, and activation patching."""
