"""A mixture of experts as a feed-forward. It has no Python names: `network` cimports it."""
