"""The wire formats. Each is a thin translation to `GenerationRequest`, and back from `ChoiceDelta`."""
