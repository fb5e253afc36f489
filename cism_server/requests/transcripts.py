"""Running a transcription as a job, and writing a transcript in OpenAI's formats."""

import html
import zlib
from collections.abc import AsyncGenerator
from typing import Any, Literal

import msgspec

from cism_core.api.transcripts import Segment, Transcript
from cism_core.engine.transcription import Transcription
from cism_server.requests.job import Job

TranscriptFormat = Literal["json", "text", "verbose_json", "srt", "vtt"]


async def new_segments(job: Job, transcription: Transcription) -> AsyncGenerator[list[Segment], None]:
    """Takes a transcription to its end. Each window is a request of its own, so others get their turns."""
    job.keeps_outputs = False
    while not transcription.done:
        yield await job.prepare(transcription.advance, budgeted=False)
        if transcription.request:
            await job.complete([transcription.request])


def written(
    transcript: Transcript, format: TranscriptFormat, *, translated: bool, words: bool, **more: Any
) -> bytes:
    """The whole reply. `more` are further fields of one that is JSON."""
    if format == "text":
        return f"{transcript.text}\n".encode()
    if format in ("srt", "vtt"):
        return _subtitles(transcript.segments, format == "vtt").encode()
    reply: dict[str, Any] = {
        "text": transcript.text,
        "usage": {"type": "duration", "seconds": transcript.duration},
    }
    if format == "verbose_json":
        reply |= {
            "task": "translate" if translated else "transcribe",
            "language": "en" if translated else transcript.language or "",
            "duration": transcript.duration,
            "segments": [_segment(number, segment) for number, segment in enumerate(transcript.segments)],
        }
        reply |= (
            {"words": [word for segment in transcript.segments for word in segment.words]} if words else {}
        )
    return msgspec.json.encode(reply | more)


def _segment(number: int, segment: Segment) -> dict[str, Any]:
    fields, text = msgspec.structs.asdict(segment), segment.text.encode()
    del fields["words"]
    seek = round(100 * fields.pop("window_start"))
    return {"id": number, "seek": seek, **fields, "compression_ratio": len(text) / len(zlib.compress(text))}


def _subtitles(segments: list[Segment], is_vtt: bool) -> str:
    def clock(seconds: float) -> str:
        whole, milliseconds = divmod(round(seconds * 1000), 1000)
        point = "." if is_vtt else ","
        return f"{whole // 3600:02}:{whole // 60 % 60:02}:{whole % 60:02}{point}{milliseconds:03}"

    cues = ["WEBVTT\n\n"] if is_vtt else []
    for number, segment in enumerate(segments, 1):
        text = " ".join(segment.text.split())  # a blank line would end the cue, and an arrow begin one
        text = html.escape(text, quote=False) if is_vtt else text.replace("-->", "->")
        cues += [
            "" if is_vtt else f"{number}\n",
            f"{clock(segment.start)} --> {clock(segment.end)}\n{text}\n\n",
        ]
    return "".join(cues)
