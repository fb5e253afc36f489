import os
from pathlib import Path

import numpy as np
import pytest

from cism_core.host import machine
from cism_core.native import transformer


@pytest.fixture(scope="session", autouse=True)
def watched_memory():
    """Under `make sanitize`, weights and KV come from malloc: AddressSanitizer does not watch mmap."""
    with pytest.MonkeyPatch.context() as patch:
        if os.environ.get("CISM_SANITIZE") == "1":
            assert b"__asan_report" in Path(transformer.__file__).read_bytes()
            patch.setattr(machine, "allocate", lambda size: np.zeros(size, np.uint8))
        yield
