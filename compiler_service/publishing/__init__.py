"""The compiler's end of the link: pushes snapshots to decoders, and compiles what they miss."""
