"""The registry's Alembic migrations. The compiler service runs them when it starts."""
