"""The front ends for context-free grammars: Lark and GBNF. Open `lark` or `gbnf` first.

Lark:
1. `lark_size` refuses a grammar that would expand too far.
2. `lark_loader` has Lark's own loader expand it to BNF.
3. `lark` writes its rules, with the lexemes that the regex front end makes of its terminals.

GBNF:
1. `gbnf_reader` parses the text into the nodes of `tree`.
2. `gbnf` makes a lexeme of each stretch without recursion, and `tree.RuleWriter` writes the rules around those.
"""
