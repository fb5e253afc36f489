"""FWKV's mixer. It has no Python names: `network` cimports it."""
