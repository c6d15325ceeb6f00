"""Sources of samples, and decoding them."""
