"""Finds a short way to complete a reply, so that it is valid even when its budget runs out."""
