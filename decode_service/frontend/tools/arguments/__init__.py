"""A call's arguments, between JSON and the syntax in which a model writes them.

`writing` goes one way. `reader` and `tagged` go the other as a reply arrives, and remember where each byte went.
`types` settles whether a raw `2` is a number or a string.
"""
