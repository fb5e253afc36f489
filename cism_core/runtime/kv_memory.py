"""The bytes of a model's KV pool."""

import numpy as np
from numpy.typing import NDArray

from cism_core.api.errors import ModelError, SettingError
from cism_core.host import machine
from cism_core.native.paged_attention import block_stride


class KvMemory:
    """One allocation of the pool. Any thread may copy blocks out and in, and never waits for a step.

    The caller must hold the block, so that no step writes what is read or uses what is written. Once the
    model has closed or replaced the pool, both raise `ModelError`. A copy that has begun ends on the old
    memory.
    """

    def __init__(self, blocks: int, block_bytes: int) -> None:
        self.block_bytes = block_bytes
        size = blocks * block_stride(block_bytes)
        try:
            memory = machine.allocate(size)
        except (OSError, OverflowError):
            raise SettingError(
                f"Cannot reserve {size >> 20:,} MB for the KV cache: lower its size."
            ) from None
        self._rows: NDArray[np.uint8] | None = memory.reshape(blocks, -1)

    @property
    def rows(self) -> NDArray[np.uint8]:
        """A row for each block, with padding at its end."""
        rows = self._rows
        if rows is None:
            raise ModelError("The KV cache has been freed.")
        return rows

    def read_block(self, block: int) -> bytes:
        """A copy of a block. What its group uses of a full one depends only on tokens and fingerprint."""
        return self.rows[block, : self.block_bytes].tobytes()

    def write_block(self, block: int, data: bytes | memoryview) -> None:
        """Fills a block with what `read_block` gave."""
        self.rows[block, : self.block_bytes] = np.frombuffer(data, np.uint8).reshape(self.block_bytes)

    def close(self) -> None:
        """Lets go of the memory."""
        self._rows = None
