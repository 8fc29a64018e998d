"""The front ends. Each reads one notation, and lowers it to rules.

`json_schema`, `regex`, `cfg` (Lark and GBNF) and `guidance` each list their passes. Before any of them, `sources` turns
a file or a request's field into a `Source`.
"""
