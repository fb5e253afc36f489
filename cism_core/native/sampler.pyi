"""The sampler. It has no Python names: the forward pass cimports it."""
