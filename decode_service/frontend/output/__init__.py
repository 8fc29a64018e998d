"""Turns a choice's tokens into text, thoughts and calls, and reports what the constraint did to them."""
