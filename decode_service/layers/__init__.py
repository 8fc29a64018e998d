"""What models are made of: linear layers, attention over the KV pool, and the output layer."""
