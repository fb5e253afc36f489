def available() -> list[str]:
    """The kernels that this CPU can run, fastest first."""

def spin(kernel: str, rounds: int) -> int:
    """Multiplies and adds 8-bit integers in registers, without the GIL, and counts the products."""
