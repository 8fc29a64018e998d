"""The registry's HTTP API: Confluent's routes, and Guiderail's own."""
