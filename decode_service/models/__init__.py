"""The model architectures, each of which computes logits for a packed batch."""
