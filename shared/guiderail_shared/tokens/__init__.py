"""A model's vocabulary, as bytes and as a trie. It knows nothing of grammars."""
