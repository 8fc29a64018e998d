"""Holds a reply to its grammar: masks, redirects, jump-forward and closing."""
