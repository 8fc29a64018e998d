"""Each wire format that asks for text: a thin translation to `Ask`, and back from `Delta`."""
