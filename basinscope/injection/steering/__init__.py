"""Methods that add a direction to the residual stream, and measure a metric of the next token's logits."""
