"""The forward pass. It has no Python names: `transformer` cimports it."""
