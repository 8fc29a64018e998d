"""The front end for JSON Schema: read into formulas, solved to unions of shapes, and only then lowered to rules.

Open `shapes` first, for the types that all passes share. `lower` drives the passes, one value at a time:

1. `document` locates subschemas and resolves `$ref`, with `library` where there are several documents.
2. `reader` makes a formula of a subschema. `keywords` reads what constrains one type, and `lint` warns of mistakes.
3. `solver` solves formulas to a union of shapes, with `complement` for negation and `membership` for constants.
4. `objects` and `arrays` write the rules of containers, and share their state in `values`. `notation` makes the
   lexemes, from the automata of `numbers` (with `comparison`), `strings` and `formats`. `call_notations` makes
   them for a tool's arguments, where a model does not write those as JSON.

Off that path, `relaxed` loosens the last fields of the root, `outline` lists each value's keywords for the decoder,
`showing` inlines references for a prompt, and `inclusion` proves that one schema includes another.
"""
