"""Tool calls: how tools are offered, how a model writes calls, the frame that enforces that, and their parser.

Open `call_format` first. `families` lists the known formats, and `detection` finds which one a chat template has. A
format is then used three times: `history` writes earlier calls in it, `frames` makes its grammar, and `call_parser`
reads a reply, with `arguments` to turn each call's arguments into JSON.
"""
