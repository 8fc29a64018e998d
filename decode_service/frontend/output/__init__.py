"""Turns a choice's tokens into text, reasoning and tool calls, and reports what the constraint did to them."""
