"""The thread team."""

def release_threads() -> None:
    """Ends the idle threads of the caller's team. The next step starts new ones."""

def bound_cpus() -> set[int]:
    """The CPUs to which OpenMP's variables bind teams; empty if they bind none."""
