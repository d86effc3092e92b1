"""The shortest perturbation of an activation that takes a metric past a threshold."""
