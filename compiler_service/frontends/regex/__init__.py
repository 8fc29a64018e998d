"""The front end for regular expressions, which the other front ends also use for their patterns and terminals.

1. `translation` rewrites what Python's parser cannot read.
2. `reader` parses that into the nodes of `tree`, with the character sets of `classes`.
3. `counted` takes out the large repeats that `repeats` finds, for a match of the whole text. `terminals` does the same
   for the first match, which is what a lexer reads. Both give `pieces`.
4. `lower` builds the automaton of each piece.
5. `symbols` runs these passes and puts the pieces in a rule. Open it first.

Off that path, `shadowing` finds the branches of a terminal that can never match.
"""
