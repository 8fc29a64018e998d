"""Gets the snapshot for a constraint: from memory, from disk, or from the compiler."""
