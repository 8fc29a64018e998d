"""OpenAI's HTTP API. Each route is a thin translation to and from one `Generation`."""
