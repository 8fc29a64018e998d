"""Finds a model's files and reads them: its configuration, its tokenizer and its weights."""
