"""From a model id or folder to packed weights that the native engine can run."""
