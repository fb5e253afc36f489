"""Whisper, against transformers and against itself under load."""

import numpy as np
import pytest

from bench.pages import error_rate
from bench.voices import words
from cism_core import (
    Engine,
    ParameterError,
    SettingError,
    UnsupportedError,
    kernels,
    open_checkpoint,
    prepare_folder,
)
from cism_core.media.alignment import token_starts
from cism_core.tasks.transcribe import repeats
from tests.media.hearing_checks import check_against_transformers, first_window
from tests.reference.speech import CASES, ENGLISH_ONLY, TINY, samples
from tests.tiny import hearing

SECOND = 16_000
# With where espeak-ng's own output for each starts.
SENTENCES = {
    "Because of the weather her mother carried the books beside the river.": 0,
    "Later that evening the captain left a message beside the river.": 3.62,
    "With great care the old farmer read the newspaper at the market.": 7.41,
}
CLEAR_WORDS = ("river", "captain", "message", "great", "market")  # to whisper-tiny, even in noise
SAID = words(" ".join(SENTENCES))


@pytest.fixture(scope="module")
def whisper():
    with Engine.from_pretrained(TINY) as engine:
        yield engine


@pytest.fixture(scope="module")
def tiny_whisper(tmp_path_factory):
    return hearing.build(tmp_path_factory.mktemp("whisper"))


def noise(seconds, level, seed=0):
    return np.random.default_rng(seed).standard_normal(int(seconds * SECOND), np.float32) * np.float32(level)


@pytest.mark.parametrize("case", CASES)
def test_greedy_tokens_and_logprobs_are_those_of_transformers(case, tiny_whisper):
    model, clip, options = CASES[case]
    with Engine.from_pretrained(model or tiny_whisper, "fp32") as engine:
        check_against_transformers(engine, case, clip, options)


@pytest.mark.parametrize("precision", ["fp32", "int8"])
def test_bits_are_equal_on_every_kernel_in_a_batch_after_preemption_and_once_prepared(
    precision, tiny_whisper, tmp_path
):
    def bits(model, clips, **options):
        with Engine.from_pretrained(model, precision, **options) as engine:
            requests, tasks = zip(
                *(first_window(engine, clip, word_timestamps=True, temperature=0.5) for clip in clips),
                strict=True,
            )
            engine.complete(requests)
            return (
                (tasks[-1].output, tasks[-1].logprobs, tasks[-1].tap.out.tobytes()),
                engine.info,
                engine.stats(),
            )

    alone, info, _ = bits(tiny_whisper, ["en"], threads=1)
    for kernel in kernels():
        assert (
            bits(tiny_whisper, ["de", "de", "en"], kernel=kernel, threads=2, prefill_chunk_tokens=50)[0]
            == alone
        )
    crowded, _, stats = bits(
        tiny_whisper, ["de", "en"], kv_cache_mb=30 * 16 * info.kv_bytes_per_token / 2**20
    )
    assert crowded == alone and stats.preemptions
    prepare_folder(open_checkpoint(tiny_whisper), tmp_path / "prepared", precision)
    assert bits(tmp_path / "prepared", ["en"])[0] == alone != bits(tiny_whisper, ["de"])[0]


def test_words_and_segments_have_the_times_at_which_they_were_said(whisper):
    transcript = whisper.transcribe(
        np.concatenate([np.zeros(40 * SECOND, np.float32), samples("en")]), word_timestamps=True
    )
    heard = [word for segment in transcript.segments for word in segment.words]
    assert (transcript.language, round(transcript.duration)) == ("en", 51) and error_rate(
        SAID, words(transcript.text)
    ) < 20
    assert " ".join(word.word for word in heard) == transcript.text
    for sentence, start in SENTENCES.items():
        (first,) = (word for word in heard if word.word.lower() == words(sentence)[0])
        assert first.start - 0.5 < 40 + start < first.end
    times = [time for word in heard for time in (word.start, word.end)]
    assert times == sorted(times)


@pytest.mark.parametrize("background", [0, 0.02], ids=["with pauses", "in noise"])
def test_no_word_is_lost_or_doubled_where_windows_meet(whisper, background):
    clip = samples("en")
    transcript = whisper.transcribe(
        np.tile(clip, 6) + noise(len(clip) * 6 / SECOND + 1, background)[: 6 * len(clip)], "en"
    )
    heard = words(transcript.text)
    assert len({segment.window_start for segment in transcript.segments}) >= 3
    assert [word for word in heard if word in CLEAR_WORDS] == [
        word for word in SAID if word in CLEAR_WORDS
    ] * 6


def test_silence_and_noise_give_no_text(whisper):
    times = np.arange(20 * SECOND) / SECOND
    clicks = np.where(np.arange(len(times)) % 9000 < 200, noise(20, 0.3), 0)
    beeps = 0.3 * np.sin(2 * np.pi * 700 * times) * (times % 1 < 0.2)
    rumble = np.convolve(noise(20, 0.02), np.ones(100), "same")
    gusts = noise(20, 0.1) * (1.1 + np.sin(2 * np.pi * 1.5 * times))
    sounds = [
        np.zeros(100),
        np.zeros(70 * SECOND),
        noise(40, 0.3),
        noise(1, 1e-3),
        0.3 * np.sin(2 * np.pi * 50 * times),
    ]
    assert [whisper.transcribe(sound).text for sound in (*sounds, rumble, clicks, beeps, gusts)] == [""] * 9
    assert whisper.transcribe(samples("en", 0.45)).text  # a lone word, which the model doubts
    quiet = whisper.transcribe(np.concatenate([samples("en") / 100, noise(35, 1e-4)]))
    assert error_rate(SAID, words(quiet.text)) < 20


def test_a_window_that_loops_is_tried_again_with_the_same_result_each_time(whisper):
    def attempts():  # in the wrong language
        transcription, found = whisper.prepare_transcribe(samples("de"), "ja"), []
        while not transcription.done:
            transcription.advance()
            if request := transcription.request:
                found.append(request.unfinished[0])
                whisper.complete([request])
        return found, transcription.transcript

    (first, second, *_), transcript = attempts()
    assert repeats(first.text_ids) and (first.sampler.temperature, second.sampler.temperature) == (0, 0.2)
    assert transcript == attempts()[1] and not any(repeats(segment.tokens) for segment in transcript.segments)


def test_tokens_are_aligned_in_order():
    scores = np.repeat(np.eye(3), [2, 5, 3], axis=1)
    scores[2, 0] = scores[0, 9] = 3  # which no path in order can reach
    assert token_starts(scores) == [0, 2, 7] and token_starts(np.zeros((4, 2))) == [0, 0, 1, 1]


def test_what_a_model_cannot_do_is_refused(whisper, engine):
    for call, error, message in (
        (lambda: whisper.generate("a"), UnsupportedError, "It can do: transcription"),
        (lambda: engine.transcribe(samples("en")), UnsupportedError, "no model for transcription"),
        (lambda: whisper.transcribe(samples("en"), "klingon"), ParameterError, "af, am"),
        (
            lambda: Engine.from_pretrained(ENGLISH_ONLY).transcribe(b"", translate=True),
            UnsupportedError,
            "only English",
        ),
        (lambda: Engine.from_pretrained(TINY, "hybrid-int4"), SettingError, "int8 or fp32"),
        (lambda: Engine.from_pretrained(TINY, kv_cache_mb=1), SettingError, "1,952 positions"),
    ):
        with pytest.raises(error, match=message):
            call()
