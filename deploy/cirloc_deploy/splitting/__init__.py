"""The parts of `split-model`."""
