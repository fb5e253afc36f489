"""From a model id or folder to a checked checkpoint."""
