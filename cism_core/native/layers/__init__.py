"""The arithmetic of each kind of layer in `spec/layers.py`: one module a kind, which builds a `Sublayer`."""
