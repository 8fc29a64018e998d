"""The phases of a step that pass over the whole batch: packing its rows, preparing their sampling, and settling."""
