class Arena:
    """Owns memory for other compiled modules. It has no Python methods."""
