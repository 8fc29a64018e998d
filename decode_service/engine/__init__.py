"""Turns prompts into tokens, one step at a time. It knows neither HTTP nor tensors: an executor runs the model."""
