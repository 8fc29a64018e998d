"""JSON Schema: read into formulas, solved to unions of shapes, and only then lowered to rules."""
