"""The rows and coordinates of pictures. It has no Python names: `transformer` cimports it."""
