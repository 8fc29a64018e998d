"""The API processes. The first starts the engine and any *secondaries*, and keeps the grammars and metrics of all."""
