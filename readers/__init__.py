"""From what --data names to samples, and from samples to tensors."""
