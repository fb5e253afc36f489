"""Per-layer inputs. It has no Python names: `network` and `forward` cimport it."""
