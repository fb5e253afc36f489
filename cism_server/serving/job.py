"""One admitted HTTP request, and the engine requests that it makes."""

import asyncio
import secrets
import time
from collections.abc import Iterable

import msgspec

from cism_core import Output, Request, Timings, Usage
from cism_server.serving.errors import ApiError
from cism_server.serving.registry import ServedModel
from cism_server.serving.runner import Runner


class Job:
    def __init__(self, prefix: str, model: ServedModel, runner: Runner) -> None:
        self.id = prefix + secrets.token_hex(12)
        self.model = model
        self.engine = model.engine
        self.requests: list[Request] = []
        self.unfinished = 0  # requests whose last output has not been taken
        self.failure: Exception | None = None
        self._runner = runner
        self._outputs: list[Output] = []  # at most one a token, so a stalled client holds bounded memory
        self._waiter: asyncio.Future[None] | None = None

    def submit(self, request: Request) -> None:
        if self.failure is not None:
            raise self.failure
        self._runner.submit(self.engine, request, self._receive)
        self.requests.append(request)
        self.unfinished += 1

    async def outputs(self) -> list[Output]:
        """All that came since the last call, and at least one. After them, raises if the job has failed."""
        while not self._outputs:
            if self.failure is not None:
                raise self.failure
            self._waiter = asyncio.get_running_loop().create_future()
            await self._waiter
        outputs, self._outputs = self._outputs, []
        self.unfinished -= sum(output.last for output in outputs)
        return outputs

    async def complete(self, requests: Iterable[Request]) -> list[Output]:
        """Submit `requests`, and return all their outputs."""
        for request in requests:
            self.submit(request)
        outputs = []
        while self.unfinished:
            outputs += await self.outputs()
        return outputs

    def fail(self, error: Exception) -> None:
        self.failure = self.failure or error
        self.abort()
        self._wake()

    def abort(self) -> None:
        for request in self.requests:
            self._runner.abort(self.engine, request)

    @property
    def usage(self) -> Usage:
        usages = [request.usage for request in self.requests]
        return Usage(
            prompt_tokens=sum(usage.prompt_tokens for usage in usages),
            completion_tokens=sum(usage.completion_tokens for usage in usages),
            cached_tokens=sum(usage.cached_tokens for usage in usages),
            spec_proposed=sum(usage.spec_proposed for usage in usages),
            spec_accepted=sum(usage.spec_accepted for usage in usages),
        )

    @property
    def timings(self) -> Timings:
        """With several requests: the wait and prefill of the first, and the rate of all since it started."""
        first = self.requests[0]
        timeline, timings = first.timeline, first.timings
        if len(self.requests) == 1 or timeline.scheduled is None or timeline.first_token is None:
            return timings
        end = max(request.timeline.finished or time.monotonic() for request in self.requests)
        tokens = sum(request.usage.completion_tokens for request in self.requests)
        return msgspec.structs.replace(
            timings,
            decode_ms=(end - timeline.first_token) * 1000,
            tokens_per_second=tokens / (end - timeline.scheduled),
            preemptions=sum(len(request.timeline.preempted) for request in self.requests),
        )

    def _receive(self, output: Output) -> None:
        if output.error is not None:
            self.fail(output.error)
        elif output.finish_reason == "abort":  # not by this job, which would have stopped listening
            self.fail(ApiError("server_unavailable", "The model was closed."))
        else:
            self._outputs.append(output)
            self._wake()

    def _wake(self) -> None:
        if self._waiter is not None and not self._waiter.done():
            self._waiter.set_result(None)
