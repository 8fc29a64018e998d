"""What both services need to serve HTTP: start-up and draining, API keys, request logs and OpenAPI."""
