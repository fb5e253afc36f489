"""Reads a multipart form that holds one file, which may be far too large for memory."""

import asyncio
import time
import warnings
from collections import defaultdict
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from tempfile import SpooledTemporaryFile
from typing import BinaryIO, NamedTuple, cast

from aiohttp import BodyPartReader, web
from aiohttp.http import HttpProcessingError
from aiohttp.multipart import BadContentDispositionHeader, BadContentDispositionParam

from cism_server.errors import ApiError
from cism_server.http.keys import SERVICE, SETTINGS

MAX_UPLOAD_BYTES = 2 * 2**30
MOST_HELD_BYTES = 4 * 2**30  # of all uploads together
_MOST_FIELD_BYTES = 2**16  # of the other fields together
_MOST_PARTS = 64
_PIECE = 2**16
_LEAST_RATE = 50_000  # bytes a second, once --client-timeout has passed

# They would put a client's header in the log. The part then has no name, and is passed over.
for _category in (BadContentDispositionHeader, BadContentDispositionParam):
    warnings.filterwarnings("ignore", category=_category)


class Upload(NamedTuple):
    """A form's text fields, each with all its values, and its `file`."""

    fields: dict[str, list[str]]
    file: BinaryIO


class _Spool(SpooledTemporaryFile[bytes]):
    """Seems to end when it is closed: a decoder's thread may outlive a cancelled request by a packet."""

    def read(self, size: int = -1) -> bytes:
        with suppress(ValueError):
            return super().read(size)
        return b""

    def seek(self, offset: int, whence: int = 0) -> int:
        with suppress(ValueError):
            return super().seek(offset, whence)
        return -1


@asynccontextmanager
async def read_upload(request: web.Request) -> AsyncIterator[Upload]:
    """The file has no name on disk, and is gone when the block ends."""
    lanes, seconds = request.app[SERVICE].lanes, request.app[SETTINGS].client_timeout
    if request.content_type != "multipart/form-data":
        raise ApiError("invalid_request", "Send a multipart form, with the recording as `file`.", "file")
    fields: dict[str, list[str]] = defaultdict(list)
    size, field_bytes, has_file, began = 0, 0, False, time.monotonic()

    async def pieces(part: BodyPartReader, timeout: asyncio.Timeout) -> AsyncIterator[bytes]:
        nonlocal size
        while not part.at_eof():
            piece = await part.read_chunk(_PIECE)
            size += len(piece)
            lanes.uploaded_bytes += len(piece)
            if max(size, request.content_length or 0) > MAX_UPLOAD_BYTES:
                raise ApiError(
                    "request_too_large", f"The body is over the limit of {MAX_UPLOAD_BYTES >> 30} GiB."
                )
            if lanes.uploaded_bytes > MOST_HELD_BYTES and size > 2**20:
                raise ApiError("queue_full", "Too many large files are waiting. Try again shortly.")
            timeout.reschedule(min(time.monotonic(), began + size / _LEAST_RATE) + seconds)
            yield piece
            await asyncio.sleep(0)

    with _Spool(_PIECE) as file:
        try:
            try:
                async with asyncio.timeout(seconds) as timeout:
                    reader = await request.multipart()
                    for _ in range(_MOST_PARTS):
                        if not isinstance(part := await reader.next(), BodyPartReader):
                            break
                        if part.name == "file" and not has_file:
                            has_file = True
                            async for piece in pieces(part, timeout):
                                file.write(piece)
                            continue
                        value = b""
                        async for piece in pieces(part, timeout):
                            value, field_bytes = value + piece, field_bytes + len(piece)
                            if field_bytes > _MOST_FIELD_BYTES or part.name == "file":
                                raise ValueError("it has several files, or long fields")
                        fields[part.name or ""].append(value.decode(errors="replace"))
                    if part is not None:
                        raise ValueError("it has too many parts, or parts within parts")
            except TimeoutError:
                raise ApiError("request_timeout", "The upload stalled, or was too slow.") from None
            except (
                ValueError,
                AssertionError,
                RuntimeError,
                HttpProcessingError,
                web.RequestPayloadError,
            ) as error:
                raise ApiError("invalid_request", f"The multipart form is not valid: {error}.") from None
            except ConnectionError:
                raise
            except OSError as error:
                raise ApiError(
                    "server_unavailable", f"The upload cannot be kept: {error.strerror}."
                ) from None
            if not has_file:
                raise ApiError("invalid_parameter", "The form has no `file`.", "file")
            file.seek(0)
            yield Upload(fields, cast(BinaryIO, file))
        finally:
            lanes.uploaded_bytes -= size
