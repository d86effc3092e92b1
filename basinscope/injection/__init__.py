"""Methods that edit a model's activations: a store and a model in, a result out."""
