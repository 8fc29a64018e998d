"""Subjects and their immutable versions: the tables, and the rules for adding to them. It knows no HTTP.

`queries` has the SQL that reads, and `change` the SQL that writes. `store` runs both, and is what callers hold.
"""
