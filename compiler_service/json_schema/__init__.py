"""JSON Schema: read into shapes, which are intersected, and only then lowered to rules."""
