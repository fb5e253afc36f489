class Builder:
    """Hands each layer its tensors and its buffers. It has no Python methods."""
