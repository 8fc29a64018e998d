"""The decode service's metrics."""
