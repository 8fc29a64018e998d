"""Tool calls: how they are offered, how a model writes them, the grammar that holds it to that, and their reader."""
