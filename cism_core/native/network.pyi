"""The structs of the forward pass. They have no Python names: it cimports them."""
