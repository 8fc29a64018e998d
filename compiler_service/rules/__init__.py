"""Builds the intermediate form, and the passes that leave it free of dead ends."""
