"""Finds the tokens that a parser state allows, by walking the token trie with its lexemes."""
