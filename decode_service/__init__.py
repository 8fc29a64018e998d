"""Serves a model behind OpenAI's API. It has no public Python names: run `guiderail decode`."""
