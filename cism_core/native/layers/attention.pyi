"""Attention as a mixer. It has no Python names: `network` cimports it."""
