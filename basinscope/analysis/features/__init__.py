"""`sae atlas`, and the entries of the report's feature panel."""
