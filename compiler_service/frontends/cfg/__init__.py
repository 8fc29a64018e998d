"""Context-free grammars: Lark and GBNF."""
