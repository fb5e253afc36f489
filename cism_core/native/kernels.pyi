def available() -> list[str]:
    """The kernels that this CPU can run, fastest first."""
