"""Tool calls: how tools are offered, how a model writes calls, the frame that enforces that, and their parser."""
