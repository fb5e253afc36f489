"""Times Whisper against faster-whisper, compares their word error rates, and runs a long recording."""

import statistics
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import numpy as np

from bench import peer, servers
from bench.checks import Figure
from bench.child import child
from bench.client import Client, form
from bench.pages import error_rate
from bench.pictures import longest_gap
from bench.saved import saved
from bench.voices import LANGUAGES, encoded, speak, words

TRANSCRIPTIONS = "/v1/audio/transcriptions"
Timed = tuple[float, list[str]]  # the seconds that some files took together, and their texts
Transcriber = Callable[..., Timed]

_VENV = peer.HOME / "faster-whisper"
_NEEDS = ("faster-whisper", "torch==2.13.0", "transformers")  # the last two only convert its models
_PERSON = peer.SOURCE / "tools/mtmd/test-2.mp3"  # there once `make peer` has run
_CHAT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


@contextmanager
def _peer(model: str, threads: int) -> Iterator[Transcriber]:
    """faster-whisper at int8, timed inside its own process."""
    if not (_VENV / ".installed").exists():
        peer.execute(sys.executable, "-m", "venv", _VENV)
        peer.execute(_VENV / "bin/pip", "install", "--quiet", "--no-compile", *_NEEDS)
        (_VENV / ".installed").touch()

    def convert(target: Path) -> None:
        options = ("--output_dir", target, "--copy_files", "tokenizer.json", "preprocessor_config.json")
        peer.execute(_VENV / "bin/ct2-transformers-converter", "--model", peer.download(model), *options)

    folder = saved("faster-whisper", (model,), convert)
    with (
        tempfile.TemporaryDirectory() as scratch,
        child([_VENV / "bin/python", "-I"], "whisper_peer.py", folder, threads) as ask,
    ):

        def transcribe(files: list[bytes], language: str = "en", parallel: bool = False) -> Timed:
            paths = [Path(scratch, f"{number}.wav") for number in range(len(files))]
            for path, file in zip(paths, files, strict=True):
                path.write_bytes(file)
            seconds, texts = ask([list(map(str, paths)), language, parallel])
            return seconds, texts

        yield transcribe


def _ours(server: Client, files: list[bytes], language: str = "en") -> Timed:
    bodies, start = [form(language=language, file=file) for file in files], time.perf_counter()
    with ThreadPoolExecutor(len(files)) as clients:
        replies = list(clients.map(partial(server.call, TRANSCRIPTIONS), bodies))
    return time.perf_counter() - start, [reply["text"] for reply in replies]


def _error_figures(name: str, said: str, ours: str, theirs: str) -> list[Figure]:
    own, other = (error_rate(words(said), words(heard)) for heard in (ours, theirs))
    return [
        Figure(f"word errors, {name}", own, "%", "at most", other + 1),
        Figure("  faster-whisper's", other, "%"),
    ]


def speech_race(size: str, kernel: str, threads: int, rounds: int, llama: Path | None) -> list[Figure]:
    """One clip, eight at once, and ten minutes. For eight, the peer has the better of its two ways."""
    model, long = f"openai/whisper-{size}", speak("en", 600)
    clips = [encoded(speak("en", 30, seed).samples) for seed in range(1, 9)]
    with (
        servers.cism(model, "--kernel", kernel, "--threads", threads) as server,
        _peer(model, threads) as theirs,
    ):
        _ours(server, clips[:1])
        theirs(clips[:1])
        one = [(_ours(server, [clip])[0], theirs([clip])[0]) for clip in clips[:rounds]]
        apart = theirs(clips, parallel=True)[0] < theirs(clips)[0]
        eight = [(_ours(server, clips)[0], theirs(clips, parallel=apart)[0]) for _ in range(rounds)]
        file = encoded(long.samples)
        own, other = _ours(server, [file]), theirs([file])
        person = [_PERSON.read_bytes()] if _PERSON.exists() else []
        heard = [words(side[1][0]) for side in (theirs(person), _ours(server, person))] if person else None
    races = {
        "a 30 s clip": (*map(statistics.median, zip(*one, strict=True)), 2),
        "eight clips at once": (*map(statistics.median, zip(*eight, strict=True)), 2.5),
        "ten minutes": (own[0], other[0], 2),
    }
    figures = []
    for name, (seconds, rival, target) in races.items():
        figures.append(Figure(f"whisper-{size}: {name}", seconds, "s"))
        figures.append(Figure("  faster than faster-whisper by", rival / seconds, "x", "at least", target))
    if heard:
        figures.append(Figure("words of a person that differ from faster-whisper's", error_rate(*heard), "%"))
    return figures + _error_figures("en", long.text, own[1][0], other[1][0])


def speech_languages(kernel: str, threads: int, rounds: int, llama: Path | None) -> list[Figure]:
    """Word errors of whisper-base on ten minutes of each other language."""
    model, figures = "openai/whisper-base", []
    with (
        servers.cism(model, "--kernel", kernel, "--threads", threads) as server,
        _peer(model, threads) as theirs,
    ):
        for language in LANGUAGES[1:]:
            speech = speak(language, 600)
            files = [encoded(speech.samples)]
            figures += _error_figures(
                language, speech.text, _ours(server, files, language)[1][0], theirs(files, language)[1][0]
            )
    return figures


def long_recording(kernel: str, threads: int, rounds: int, llama: Path | None) -> list[Figure]:
    """Six minutes and then an hour; and the six minutes again, beside another model's stream."""
    samples = speak("en", 360).samples
    short, long = encoded(samples), encoded(np.tile(samples, 10))
    with servers.cism("openai/whisper-base", _CHAT_MODEL, "--kernel", kernel, "--threads", threads) as server:
        minutes, before = _ours(server, [short])[0], server.megabytes("VmHWM")
        hour, after = _ours(server, [long])[0], server.megabytes("VmHWM")
        gap, _ = longest_gap(server, lambda: _ours(server, [short]))
    return [
        Figure("an hour of sound", hour, "s"),
        Figure("  takes as long as", hour / minutes, "of six minutes", "at most", 11),
        Figure("  and more memory by", after - before, "MB", "at most", 300),
        Figure("a stream's longest gap beside a recording", gap, "s", "at most", 0.5),
    ]


SPEECH_CHECKS: dict[str, Callable[[str, int, int, Path | None], list[Figure]]] = {
    "whisper-base": partial(speech_race, "base"),
    "whisper-small": partial(speech_race, "small"),
    "speech-languages": speech_languages,
    "long-recording": long_recording,
}
