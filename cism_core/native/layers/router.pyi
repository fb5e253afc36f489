"""Chooses and weighs each token's experts. It has no Python names: `experts` cimports it."""
