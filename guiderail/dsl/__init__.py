"""Programs of many calls. `s += ...` queues work, and reading a value waits for it."""
