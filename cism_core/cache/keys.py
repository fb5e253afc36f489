"""Names for blocks, by which equal prefixes find each other."""

from array import array
from collections.abc import Sequence
from hashlib import blake2b

from cism_core.api.chunks import BLOCK_SIZE
from cism_core.api.spans import Span

KEY_BYTES = 16


class BlockKeys:
    """The keys of one growing sequence. Each is a hash of the salt and of all up to a block's end.

    That is every token, and the place and the digest of every span that has begun.
    """

    def __init__(self, tokens: "array[int]", salt: bytes, spans: Sequence[Span] = ()) -> None:
        self._tokens = tokens
        self._digests: dict[int, bytes] = {}  # of the spans that begin in a block, by its end
        for span in spans:
            end = (span.start // BLOCK_SIZE + 1) * BLOCK_SIZE
            self._digests[end] = self._digests.get(end, b"") + span.start.to_bytes(4) + span.digest
        self._chain = [_hash(salt)]  # then the key of each block that has been asked for

    def __getitem__(self, index: int) -> bytes:
        """The key of block `index`, which must be full."""
        chain = self._chain
        while len(chain) <= index + 1:
            end = len(chain) * BLOCK_SIZE
            tokens = self._tokens[end - BLOCK_SIZE : end].tobytes()
            chain.append(_hash(chain[-1] + tokens + self._digests.get(end, b"")))
        return chain[index + 1]


def _hash(data: bytes) -> bytes:
    return blake2b(data, digest_size=KEY_BYTES).digest()
