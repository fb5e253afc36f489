"""`cism run-batch`: answers a file of requests in OpenAI's batch format, with no server.

Results are written in the order of the input, each with a digest of its request. So the output alone says
where to resume, and whether it belongs to this input.
"""

import argparse
import asyncio
import codecs
import fcntl
import gc
import io
import math
import os
import re
import stat
import sys
from collections import deque
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from typing import Any, BinaryIO

import msgspec

from cism_core import SettingError
from cism_core.api.options import Progress
from cism_core.store.presets import find_preset
from cism_server.commands.flags import REAL_LOAD_OPTIONS, serve_options
from cism_server.commands.progress import load_showing_progress, shown_progress
from cism_server.http.body import MAX_BODY_WITH_PICTURES
from cism_server.models.load_spec import LoadSpec
from cism_server.requests.service import Service
from cism_server.routes.batch_lines import ID_PREFIX, Result, answer_line, line_id
from cism_server.settings import Settings

OPTIONS = REAL_LOAD_OPTIONS | serve_options(
    *("context_length", "chat_template", "kv_cache_mb", "max_batch", "max_batch_tokens", "spec_k"),
    *("draft_model", "thinking_budget", "allow_media_host"),
)
_MOST_WAITING = 2048  # results that wait for an earlier line's
_MOST_BYTES = 64 * 2**20  # of those, and of the lines that are being answered


class _Written(msgspec.Struct):
    id: str
    error: msgspec.Raw


class _Batch:
    """The two files, and how far they have come."""

    def __init__(self, source: BinaryIO, output: BinaryIO) -> None:
        self.done = self.failed = 0
        self._output = output
        self._source = source
        self._lines = self._read_lines()
        self._size = os.fstat(source.fileno()).st_size
        self._bytes_done = 0
        self._bytes_held = 0

    def resume(self) -> None:
        """Skips the lines that have a result, and drops a result that was cut short."""
        kept, start = 0, f'{{"id":"{ID_PREFIX}'.encode()
        self._output.seek(0)
        for written in self._output:
            if not written.endswith(b"\n") and start.startswith(written[: len(start)]):
                break
            number, line = next(self._lines, (0, b""))
            result = None
            with suppress(ValueError):
                result = msgspec.json.decode(written, type=_Written)
            if not result or result.id != line_id(number, line):
                raise SettingError(
                    f"Line {self.done + 1} of {self._output.name} does not answer this input; remove that "
                    "file, or choose another."
                )
            self._count(len(line), bytes(result.error) != b"null")
            kept += len(written)
        self._output.truncate(kept)

    async def run(self, service: Service, model: str, progress: Progress) -> None:
        """Keeps twice a batch of lines in the engine, so that a place is filled as soon as it is free."""
        places = asyncio.Semaphore(2 * service.settings.engine_options.max_batch)
        waiting: deque[tuple[int, asyncio.Task[Result]]] = deque()

        async def answer(number: int, line: bytes) -> Result:
            try:
                result = await answer_line(service, model, number, line)
            finally:
                places.release()
            self._bytes_held += len(result.line)
            return result

        async def write_first() -> None:
            size, task = waiting.popleft()
            result = await task
            self._output.write(result.line)
            self._output.flush()
            self._bytes_held -= size + len(result.line)
            self._count(size, result.failed)
            progress("answering", min(self._bytes_done / self._size, 1) if self._size else 0)

        async with asyncio.TaskGroup() as tasks:
            for number, line in self._lines:
                await places.acquire()
                self._bytes_held += len(line)
                waiting.append((len(line), tasks.create_task(answer(number, line))))
                while waiting and (
                    waiting[0][1].done() or len(waiting) > _MOST_WAITING or self._bytes_held > _MOST_BYTES
                ):
                    await write_first()
            while waiting:
                await write_first()

    def _count(self, size: int, failed: bool) -> None:
        self._bytes_done += size + 1
        self.done += 1
        self.failed += failed

    def _read_lines(self) -> Iterator[tuple[int, bytes]]:
        """The lines that are not blank, with their numbers. Of one that is too long, only enough to tell."""
        number = 0
        while line := self._source.readline(MAX_BODY_WITH_PICTURES + 1):
            number, rest = number + 1, line
            while rest and not rest.endswith(b"\n"):
                rest = self._source.readline(2**20)
            if line := line.removeprefix(codecs.BOM_UTF8).strip():
                yield number, line


def _check_form(source: io.BufferedReader) -> None:
    """Refuses a file of which no line could be read."""
    start = source.peek().removeprefix(codecs.BOM_UTF8)
    if b"\0" in start[:4]:
        raise SettingError(f"{source.name} is not UTF-8; save it as UTF-8.")
    if re.match(rb"\s*\[\s*\{", start):
        raise SettingError(f"{source.name} is a JSON array; write one request on each line.")
    if b"}\r{" in start:
        raise SettingError(f"The lines of {source.name} end in CR alone; end them with LF.")


def run(arguments: argparse.Namespace, values: dict[str, Any]) -> None:
    """Answers the lines that have no result yet, and says how many failed."""
    settings = Settings.of(values | {"queue_timeout": math.inf, "queue_size": 1 << 20})
    preset = find_preset(arguments.model)
    try:
        with ExitStack() as files:
            source = files.enter_context(open(arguments.input, "rb"))
            _check_form(source)
            is_file = not os.path.exists(arguments.output) or stat.S_ISREG(os.stat(arguments.output).st_mode)
            output = files.enter_context(open(arguments.output, "a+b" if is_file else "ab"))
            batch = _Batch(source, output)
            if is_file:
                fcntl.flock(output, fcntl.LOCK_EX | fcntl.LOCK_NB)
                batch.resume()
            earlier = batch.done
            spec = LoadSpec.of(preset.base if preset else arguments.model, settings)
            asyncio.run(_serve(batch, spec, preset.name if preset else spec.name, settings))
    except* BlockingIOError:
        raise SettingError(f"Another run is writing {arguments.output}.") from None
    except* OSError as errors:
        error = errors.exceptions[0]
        assert isinstance(error, OSError)
        raise SettingError(f"Cannot use {error.filename or arguments.output}: {error.strerror}.") from None
    resumed = f", {earlier:,} of them by an earlier run" if earlier else ""
    print(f"Answered {batch.done:,} lines{resumed}. {batch.failed:,} have an error.", file=sys.stderr)


async def _serve(batch: _Batch, spec: LoadSpec, model: str, settings: Settings) -> None:
    service = Service(settings, records_requests=False)
    async with service.running():
        engine = await service.runner.call(lambda: load_showing_progress(spec))
        await service.registry.add(spec.name, engine)
        gc.freeze()  # collections stall the engine, so spare them what was built at start-up
        with shown_progress() as progress:
            await batch.run(service, model, progress)
