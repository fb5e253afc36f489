"""The thread team. It has no Python names: other compiled modules cimport it."""
