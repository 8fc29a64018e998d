"""The commands for daily work. Only `check` needs more than the client."""
