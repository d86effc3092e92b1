"""The datasets, groups and basin labels that analyses take as input."""
