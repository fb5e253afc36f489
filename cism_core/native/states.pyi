"""Deals recurrent states' work into slices. It has no Python names: `transformer` cimports it."""
