"""`/v1/audio/transcriptions` and `/v1/audio/translations`."""

from collections.abc import AsyncGenerator
from contextlib import aclosing, suppress
from functools import partial
from typing import Annotated, Any, Literal

import msgspec
from aiohttp import web

from cism_core import Priority
from cism_core.api.transcripts import Segment
from cism_server.errors import ApiError, as_api_error
from cism_server.http.admission import QUOTA, admit
from cism_server.http.delivery import EventStream, event
from cism_server.http.errors import error_reply
from cism_server.http.openapi import describe
from cism_server.http.upload import read_upload
from cism_server.requests.job import Job
from cism_server.requests.transcripts import TranscriptFormat, new_segments, written
from cism_server.routes.fields import priority_of
from cism_server.routes.foreign_fields import Refuse, Refused, Skipped, refuse_fields, skipped_fields
from cism_server.routes.replies import DONE

routes = web.RouteTableDef()

_MEDIA_TYPES = {"text": "text/plain", "srt": "text/plain", "vtt": "text/vtt"}
_LISTS = ("timestamp_granularities", "include")
_SEGMENT_BYTES = 1024


class AudioForm(msgspec.Struct, kw_only=True):
    """A recording, and how to write it down."""

    file: Annotated[str, msgspec.Meta(extra_json_schema={"format": "binary"})] = ""
    model: str | None = None
    language: str | None = None
    prompt: str = ""
    response_format: TranscriptFormat = "json"
    temperature: float = 0.0
    seed: int = 0
    stream: bool = False
    timestamp_granularities: list[Literal["segment", "word"]] = []
    priority: (
        Literal["background", "normal", "high", "critical"] | Annotated[int, msgspec.Meta(ge=0, le=3)]
    ) = "normal"
    include: Annotated[Any, Refuse(advice="`verbose_json` has each segment's `avg_logprob`.")] = None
    known_speaker_names: Refused = None
    to_language: Annotated[Any, Refuse("en", advice="It translates into English alone.")] = None
    hotwords: Skipped = None


def _form(fields: dict[str, list[str]]) -> AudioForm:
    given: dict[str, object] = {}
    for key, values in fields.items():
        name = key.removesuffix("[]")
        if values := [value for value in values if value]:  # a browser sends the fields that are left empty
            given[name] = values if name in _LISTS else values[-1]
    if given.get("priority") in ("0", "1", "2", "3"):
        given["priority"] = Priority(int(str(given["priority"]))).name.lower()
    try:
        form = msgspec.convert(given, AudioForm, strict=False)
    except msgspec.ValidationError as error:
        reason, _, place = str(error).partition(" - at `$.")
        name = place.rstrip("`").partition("[")[0]
        raise ApiError("invalid_parameter", f"Invalid `{name}`: {reason}.", name) from None
    refuse_fields(form)
    if form.stream and form.response_format not in ("json", "text"):
        raise ApiError("invalid_parameter", "A stream has only text: ask for `json`.", "response_format")
    if "word" in form.timestamp_granularities and form.response_format != "verbose_json":
        raise ApiError("invalid_parameter", "Only `verbose_json` has words' timestamps.", "response_format")
    return form


async def _respond(request: web.Request, translate: bool) -> web.StreamResponse:
    async with read_upload(request) as (fields, file):
        form = _form(fields)
        words = "word" in form.timestamp_granularities
        request[QUOTA].priority = priority = priority_of(form.priority)
        async with admit(request, form.model, "audio-", "transcription") as job:
            await job.reserve_recording()
            begin = partial(job.engine.prepare_transcribe, file, form.language, cancel=job.cancel)
            options: dict[str, Any] = {
                "translate": translate,
                "prompt": form.prompt,
                "word_timestamps": words,
            }
            options |= {"temperature": form.temperature, "seed": form.seed, "priority": priority}
            transcription = await job.prepare(partial(begin, **options))
            more: dict[str, Any] = {"system_fingerprint": job.engine.info.fingerprint}
            more |= {"cism_warnings": warnings} if (warnings := job.warn(skipped_fields(form))) else {}
            async with aclosing(new_segments(job, transcription)) as windows:
                if form.stream:
                    return await _stream(request, job, windows, more)
                async for _ in windows:
                    pass
            transcript = transcription.transcript
            write = partial(
                written, transcript, form.response_format, translated=translate, words=words, **more
            )
            return web.Response(
                body=await job.write(write, len(transcript.segments) * _SEGMENT_BYTES),
                content_type=_MEDIA_TYPES.get(form.response_format, "application/json"),
                charset="utf-8",
                headers={"X-Request-Id": job.id},
            )


async def _stream(
    request: web.Request,
    job: Job,
    windows: AsyncGenerator[list[Segment], None],
    more: dict[str, Any],
) -> web.StreamResponse:
    await anext(windows)  # so that a file which cannot be read is refused before the headers
    with EventStream(request) as stream, suppress(ConnectionError):
        await stream.open({"X-Request-Id": job.id})
        text = ""
        try:
            async for segments in windows:
                for segment in segments:
                    delta = segment.text if text else segment.text.lstrip()
                    text += delta
                    times = {"start": segment.start, "end": segment.end}
                    await stream.send(event({"type": "transcript.text.delta", "delta": delta, **times}))
            last = event({"type": "transcript.text.done", "text": text, **more})
        except ConnectionError:
            raise
        except Exception as error:  # noqa: BLE001 - the headers are out, so it goes as an event
            job.fail(error)
            last = event(error_reply(as_api_error(error)))
        await stream.send(last + DONE)
    return stream.response


@routes.post("/v1/audio/transcriptions")
@describe(AudioForm, is_form=True)
async def transcriptions(request: web.Request) -> web.StreamResponse:
    """Write down what a recording says."""
    return await _respond(request, translate=False)


@routes.post("/v1/audio/translations")
@describe(AudioForm, is_form=True)
async def translations(request: web.Request) -> web.StreamResponse:
    """Write down in English what a recording says."""
    return await _respond(request, translate=True)
