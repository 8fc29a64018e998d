"""A request's fields: how they are validated, and what becomes of those that the server does not read."""
