"""The front end for llguidance's dialect of Lark. Open `lexer` first, for the behaviour that it must reproduce.

`lower` drives the passes:

1. `reader` parses the text into trees, with `common` for `%import`.
2. `terminals` separates the terminals from the rules. `rust_regex` reads regexes, and `schemas` compiles `%json`.
3. `contexts` finds which terminals the parser expects together, and builds a `lexer` for those.
4. `rivals` finds, for each use of a terminal, the others that keep it from ending.
5. `variants` splits the rules where a use's rivals differ from one context to another.
6. `endings` turns rivals into limits on what may follow a lexeme, and `lower` writes the rules.
"""
