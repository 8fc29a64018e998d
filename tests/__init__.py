import os

# As the decode service sets it for its engine. Without it, a model runs twenty times slower on a busy machine.
os.environ.setdefault("GOMP_SPINCOUNT", "3000")
