"""The engine's processes, one for each rank, and the API process's handle on them."""
