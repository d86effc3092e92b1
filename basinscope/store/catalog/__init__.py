"""The saved items of a store: columns, directions, probes and current basins, each with its origin."""
