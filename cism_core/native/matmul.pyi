"""Matrix products. They have no Python names: the forward pass cimports them."""
