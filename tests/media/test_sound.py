"""Decoding recordings as people have them."""

import io
import socket
import struct
import wave

import av
import numpy as np
import pytest

from bench.voices import encoded
from cism_core import AudioError
from cism_core.media import elementary, sound
from cism_core.media.sound import Recording

TONE = (0.5 * np.sin(2 * np.pi * 440 * np.arange(48_000) / 16_000)).astype(np.float32)
FORMS = [
    ("wav", "pcm_u8", 8000, "mono"),
    ("wav", "pcm_s24le", 96_000, "7.1"),
    ("wav", "pcm_f32le", 44_100, "stereo"),
    ("mp3", "libmp3lame", 44_100, "stereo"),
    ("ipod", "aac", 48_000, "stereo"),
    ("flac", "flac", 22_050, "5.1"),
    ("ogg", "libopus", 48_000, "mono"),
    ("webm", "libopus", 48_000, "stereo"),
]


def decoded(audio):
    return Recording(audio).read(0, 1 << 30)


def video(with_sound):
    with av.open(file := io.BytesIO(), "w", "mp4") as container:
        pictures = container.add_stream("mpeg4", 5, width=32, height=32)
        track = container.add_stream("aac", 16_000, layout="mono") if with_sound else None
        container.mux([*pictures.encode(av.VideoFrame(32, 32, "yuv420p")), *pictures.encode(None)])
        if track:
            frame = av.AudioFrame.from_ndarray(TONE[None], "flt", "mono")
            frame.sample_rate = 16_000
            container.mux([*track.encode(frame), *track.encode(None)])
    return file.getvalue()


def check_tone(samples):
    assert abs(len(samples) - len(TONE)) < 2000
    assert np.abs(np.fft.rfft(samples[16_000:32_000])).argmax() == 440


@pytest.mark.parametrize("form", FORMS, ids=str)
def test_each_format_gives_the_tone_at_its_pitch_and_length(form):
    check_tone(decoded(encoded(TONE, *form)))


def test_a_video_a_tagged_mp3_and_a_wav_from_a_pipe_are_read(tmp_path):
    wav = bytearray(encoded(TONE))
    for size in (4, wav.index(b"data") + 4):
        struct.pack_into("<I", wav, size, 0xFFFFFFFF)
    (tmp_path / "concat:a|b").write_bytes(wav)
    mp3 = encoded(TONE, "mp3", "libmp3lame")
    for audio in (video(True), mp3 + b"TAG" + bytes(125), mp3[:-50], tmp_path / "concat:a|b"):
        check_tone(decoded(audio))


def test_channels_are_averaged_and_windows_join_up():
    pairs = np.random.default_rng(0).integers(-9000, 9000, (50_000, 2), np.int16)
    with wave.open(file := io.BytesIO(), "wb") as writer:
        writer.setparams((2, 2, 16_000, 0, "NONE", ""))
        writer.writeframes(pairs.tobytes())
    recording, expected = Recording(file.getvalue()), pairs.mean(axis=1) / 32_768
    for start in (0, 7001, 30_000, 45_000):
        assert np.array_equal(recording.read(start, 25_000), expected[start : start + 25_000])


def test_what_is_damaged_or_has_no_sound_says_so(monkeypatch):
    flac = bytearray(encoded(np.random.default_rng(0).random(160_000, np.float32) - 0.5, "flac", "flac"))
    for place in range(len(flac) // 2, len(flac) // 2 + 30_000, 97):
        flac[place] = 0
    for audio, message in (
        (b"", "damaged|empty"),
        (b"Dear diary," * 100, "damaged, or is not WAV"),
        (encoded(TONE, "ipod", "aac")[:3000], "damaged"),
        (bytes(flac), r"damaged after \d"),
        (video(False), "no sound"),
        (encoded(TONE)[:78], "no sound"),
        (encoded(TONE * np.float32("nan"), "wav", "pcm_f32le"), "not finite"),
        (np.zeros((2, 100)), "one channel"),
        ("/no/such.wav", "No such file"),
    ):
        with pytest.raises(AudioError, match=message):
            decoded(audio)
    monkeypatch.setattr(sound, "MAX_AUDIO_SECONDS", 2)
    with pytest.raises(AudioError, match="over the limit"):
        decoded(encoded(TONE))


def test_a_playlist_opens_no_file_and_no_address(tmp_path, monkeypatch):
    (tmp_path / "a.wav").write_bytes(encoded(TONE))
    monkeypatch.chdir(tmp_path)
    with socket.create_server(("127.0.0.1", 0)) as listener:
        listener.setblocking(False)
        address = f"http://127.0.0.1:{listener.getsockname()[1]}/a.wav"
        lists = {"a.ffconcat": "ffconcat version 1.0\nfile a.wav\n"}
        lists["a.m3u8"] = f"#EXTM3U\n#EXT-X-TARGETDURATION:3\n#EXTINF:3,\n{address}\n#EXT-X-ENDLIST\n"
        for name, text in lists.items():
            (tmp_path / name).write_text(text)
            with pytest.raises(AudioError, match="is not WAV"):
                decoded(tmp_path / name)
        with pytest.raises(AudioError, match="No such file"):
            decoded(address)
        with pytest.raises(BlockingIOError):
            listener.accept()


def test_our_logarithm_and_exponential_agree_with_numpys():
    values = np.random.default_rng(0).uniform(-60, 20, 5000)
    assert np.abs(elementary.log(np.exp(values)) - values).max() < 1e-8
    assert np.abs(elementary.exp(values) / np.exp(values) - 1).max() < 1e-6
