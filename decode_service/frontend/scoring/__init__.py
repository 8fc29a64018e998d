"""What the model's own probabilities say of a reply's fields, and of the options of a question."""
