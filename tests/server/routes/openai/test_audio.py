"""Transcription, through the `openai` client and the command line."""

import asyncio
import json
import re

import aiohttp
import numpy as np
import pytest
from openai.types.audio import (
    Transcription,
    TranscriptionStreamEvent,
    TranscriptionVerbose,
    Translation,
    TranslationVerbose,
)
from pydantic import TypeAdapter

from bench.voices import encoded
from cism_server.cli import main
from cism_server.http import upload
from cism_server.http.keys import SERVICE
from tests.reference.speech import CLIPS, TINY, samples
from tests.server.harness import error_of, parse_events

PATH = "/v1/audio/transcriptions"
ENGLISH, GERMAN = ((CLIPS / f"{name}.flac").read_bytes() for name in ("en", "de"))


def post(client, headers=None, **fields):
    form = aiohttp.FormData(default_to_multipart=True)
    for name, value in fields.items():
        form.add_field(name, value, filename="a" if isinstance(value, bytes) else None)
    return client.session.post(client.url + PATH, data=form, headers=headers)


@pytest.mark.filterwarnings("ignore:deprecated")  # the client says so of translations
async def test_the_openai_client_reads_every_format_strictly(serve):
    client = await serve(TINY)
    expected = client.engine.transcribe(ENGLISH, word_timestamps=True)
    async with client.sdk() as sdk:

        async def ask(route, shape=None, file=ENGLISH, **fields):
            reply = await route.with_raw_response.create(model=TINY, file=file, **fields)
            return shape.model_validate(json.loads(reply.text), strict=True) if shape else reply.parse()

        transcriptions, translations = sdk.audio.transcriptions, sdk.audio.translations
        assert (await ask(transcriptions, Transcription)).text == expected.text
        assert await ask(transcriptions, response_format="text") == expected.text + "\n"
        verbose = await ask(
            transcriptions,
            TranscriptionVerbose,
            response_format="verbose_json",
            timestamp_granularities=["word", "segment"],
        )
        assert (verbose.language, verbose.duration) == ("en", expected.duration)
        assert [(it.start, it.text) for it in verbose.segments] == [
            (it.start, it.text) for it in expected.segments
        ]
        assert [it.end for it in verbose.words] == [word.end for it in expected.segments for word in it.words]
        for name, cue in (
            ("srt", r"\d\n00:00:(\d\d,\d{3}) --> \S+\n(.+)\n\n"),
            ("vtt", r"\n00:00:(\d\d\.\d{3}) --> \S+\n(.+)\n"),
        ):
            subtitles = await ask(transcriptions, response_format=name)
            cues = [(float(start.replace(",", ".")), text) for start, text in re.findall(cue, subtitles)]
            assert cues == [(it.start, it.text.strip()) for it in expected.segments]
            assert subtitles.startswith("WEBVTT\n\n" if name == "vtt" else "1\n")
        *deltas, done = [
            event async for event in await transcriptions.create(model=TINY, file=ENGLISH, stream=True)
        ]
        for event in (*deltas, done):
            TypeAdapter(TranscriptionStreamEvent).validate_python(event.to_dict(), strict=True)
        assert "".join(event.delta for event in deltas) == done.text == expected.text
        english = await ask(translations, Translation, GERMAN)
        assert (
            english.text == client.engine.transcribe(GERMAN, translate=True).text and " the " in english.text
        )
        assert (
            await ask(translations, TranslationVerbose, GERMAN, response_format="verbose_json")
        ).text == english.text


@pytest.mark.parametrize(
    ("fields", "param", "message"),
    [
        ({"file": b"no sound"}, "file", "damaged"),
        ({"file": b"no sound", "stream": "true"}, "file", "damaged"),
        ({"language": "en"}, "file", "no `file`"),
        ({"file": ENGLISH, "language": "xx"}, "language", "one of this model's"),
        ({"file": ENGLISH, "temperature": "9"}, "temperature", "temperature"),
        ({"file": ENGLISH, "response_format": "diarized_json"}, "response_format", "diarized_json"),
        ({"file": ENGLISH, "timestamp_granularities[]": "word"}, "response_format", "verbose_json"),
        ({"file": ENGLISH, "include[]": "logprobs"}, "include", "avg_logprob"),
        ({"file": ENGLISH, "prompt": "a" * 70_000}, None, "long fields"),
    ],
    ids=lambda value: str(value)[:30],
)
async def test_a_bad_form_is_a_400_that_says_why(serve, fields, param, message):
    async with post(await serve(TINY), **fields) as response:
        error = await error_of(response, 400)
    assert error["param"] == param and message in error["message"]


async def test_it_has_the_key_the_limits_and_cancellation(serve, monkeypatch):
    client, key = await serve(TINY, api_key="secret"), {"Authorization": "Bearer secret"}
    service = client.app[SERVICE]
    async with post(client, file=ENGLISH) as response:
        await error_of(response, 401)
    async with client.session.post(client.url + PATH, json={}, headers=key) as response:
        assert "multipart" in (await error_of(response, 400))["message"]
    async with post(
        client, key, file=encoded(np.tile(samples("en"), 50)), stream="true", priority="0"
    ) as response:
        assert b"transcript.text.delta" in await response.content.readline()
        (job,) = service.jobs
    async with asyncio.timeout(20):
        await service.changes.wait_for(lambda: not service.jobs and service.runner.idle)
    assert (
        len(job.requests) < 10 and job.requests[0].params.priority == 0 and service.lanes.uploaded_bytes == 0
    )
    monkeypatch.setattr(upload, "MAX_UPLOAD_BYTES", 1000)
    async with post(client, key, file=ENGLISH) as response:
        await error_of(response, 413)


async def test_damage_late_in_a_stream_is_an_error_event(serve):
    sound = np.concatenate([np.tile(samples("en"), 3), np.full(16_000, np.nan, np.float32)])
    async with post(await serve(TINY), file=encoded(sound, "wav", "pcm_f32le"), stream="true") as response:
        assert "not finite" in parse_events(await response.text())[-1]["error"]["message"]


def test_the_command_writes_subtitles_and_goes_on_past_a_bad_file(tmp_path, capsys):
    (tmp_path / "bad.mp3").write_text("no sound")
    command = ["transcribe", TINY, str(tmp_path / "bad.mp3"), str(CLIPS / "en.flac")]
    assert main(command) == 1
    printed = capsys.readouterr()
    assert printed.out.startswith("Because of the weather") and "bad.mp3: The recording cannot" in printed.err
    for _ in range(2):
        assert main([*command, "--format", "srt", "--output-dir", str(tmp_path / "out")]) == 1
    assert "would be overwritten" in capsys.readouterr().err
    assert (tmp_path / "out/en.srt").read_text().startswith("1\n00:00:00,000 --> ")
