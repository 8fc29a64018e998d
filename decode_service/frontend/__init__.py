"""Turns a request into the engine's prompts and constraints, and the engine's tokens into replies.

It runs in the API process, but knows no HTTP.
"""
