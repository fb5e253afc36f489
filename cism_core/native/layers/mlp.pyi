"""The dense MLP as a feed-forward. It has no Python names: `network` cimports it."""
