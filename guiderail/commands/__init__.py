"""The commands. Those that need a service import it only when they run."""
