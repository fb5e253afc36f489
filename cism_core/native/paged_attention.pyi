from cism_core.spec.architecture import Architecture

def kv_bytes_per_token(architecture: Architecture, half: bool) -> int:
    """What one token takes in the pool, over all the layers."""

def block_bytes(architecture: Architecture, half: bool) -> int:
    """What one block takes in the pool, padding included."""
