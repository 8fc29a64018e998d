"""Enforces `uniqueItems` on objects and arrays, which takes memory of the text that no grammar has."""
