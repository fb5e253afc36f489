"""Synthetic speech from espeak-ng, with the text that it reads, and files of it in many formats."""

import io
import random
import re
import subprocess
from collections.abc import Iterator
from typing import Any, NamedTuple

import av
import numpy as np
from numpy.typing import NDArray

from cism_core.api.transcripts import SAMPLE_RATE
from cism_core.media.sound import Recording

Samples = NDArray[np.float32]

# Each sentence takes one phrase from each line. None has a number, whose spelling would be a matter of taste.
_PHRASES = {
    "en": (
        "Early in the morning|After a long discussion|During the winter|Before the meeting|On the way home|"
        "At the end of the week|Because of the weather|With great care|Later that evening|For the first time",
        "the teacher|my younger brother|a friend from the village|the doctor|our new manager|the old farmer|"
        "her mother|the captain|a young student|the driver|his sister",
        "carried the books|opened the letter|found a small box|painted the table|bought some bread|"
        "cleaned the windows|left a message|repaired the radio|lost the keys|read the newspaper|"
        "took a picture",
        "in the kitchen|near the station|behind the school|at the market|beside the river|in the garden|"
        "outside the library|under the bridge|at the office",
    ),
    "de": (
        "Am frühen Morgen|Nach einem langen Gespräch|Im Winter|Vor der Sitzung|Auf dem Weg nach Hause|"
        "Am Ende der Woche|Wegen des Wetters|Später am Abend|Zum ersten Mal",
        "hat der Lehrer|hat mein kleiner Bruder|hat ein Freund|hat die Ärztin|hat unser neuer Chef|"
        "hat der alte Bauer|hat ihre Mutter|hat ein junger Student|hat seine Schwester",
        "in der Küche|am Bahnhof|hinter der Schule|auf dem Markt|neben dem Fluss|im Garten|"
        "unter der Brücke|im Büro",
        "die Bücher getragen|den Brief geöffnet|eine kleine Tasche gefunden|frisches Brot gekauft|"
        "die Fenster geputzt|eine Nachricht geschrieben|die Schlüssel verloren|die Zeitung gelesen",
    ),
    "es": (
        "Por la mañana|Después de una larga conversación|Durante el invierno|Antes de la reunión|"
        "De camino a casa|Al final de la semana|Con mucho cuidado|Por primera vez|Aquella noche",
        "el profesor|mi hermano pequeño|un amigo del pueblo|la doctora|nuestro nuevo jefe|su madre|"
        "el capitán|un joven estudiante|su hermana",
        "llevó los libros|abrió la carta|encontró una caja|pintó la mesa|compró pan|limpió las ventanas|"
        "dejó un mensaje|perdió las llaves|leyó el periódico",
        "en la cocina|cerca de la estación|detrás de la escuela|en el mercado|junto al río|"
        "en el jardín|en la oficina",
    ),
}
LANGUAGES = tuple(_PHRASES)


class Speech(NamedTuple):
    samples: Samples
    text: str


def sentences(language: str, seed: int) -> Iterator[str]:
    dice, lines = random.Random(seed), [line.split("|") for line in _PHRASES[language]]
    while True:
        yield " ".join(dice.choice(line) for line in lines) + "."


def speak(language: str, seconds: float, seed: int = 0) -> Speech:
    """As many sentences as fit in that time."""
    pieces: list[Samples] = []
    said, length = [], 0
    for sentence in sentences(language, seed):
        command = [
            "espeak-ng",
            "-v",
            "en-us" if language == "en" else language,
            "-s",
            "160",
            "--stdout",
            sentence,
        ]
        piece = Recording(subprocess.run(command, capture_output=True, check=True).stdout).read(0, 1 << 30)
        if (length := length + len(piece)) > seconds * SAMPLE_RATE:
            break
        pieces.append(piece)
        said.append(sentence)
    return Speech(np.concatenate(pieces), " ".join(said))


def words(text: str) -> list[str]:
    """What a word error rate compares: no case, and no punctuation."""
    return re.findall(r"\w+", text.lower())


def encoded(
    samples: Samples,
    format: str = "wav",
    codec: str = "pcm_s16le",
    rate: int = SAMPLE_RATE,
    layout: str = "mono",
) -> bytes:
    """A file of the samples, which are at 16 kHz."""
    file = io.BytesIO()
    with av.open(file, "w", format) as container:
        stream: Any = container.add_stream(codec, rate, layout=layout)
        for start in range(0, len(samples), SAMPLE_RATE):
            frame = av.AudioFrame.from_ndarray(samples[None, start : start + SAMPLE_RATE], "flt", "mono")
            frame.sample_rate, frame.pts = SAMPLE_RATE, start
            container.mux(stream.encode(frame))
        container.mux(stream.encode(None))
    return file.getvalue()
