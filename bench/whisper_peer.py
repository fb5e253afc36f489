"""Runs in faster-whisper's environment: FOLDER THREADS. Each line of input lists files to transcribe."""

import json
import sys
import time
from concurrent.futures import ThreadPoolExecutor

from faster_whisper import WhisperModel  # type: ignore[import-not-found]

folder, threads = sys.argv[1], int(sys.argv[2])
together = WhisperModel(folder, "cpu", compute_type="int8", cpu_threads=threads)
apart = WhisperModel(folder, "cpu", compute_type="int8", cpu_threads=1, num_workers=threads)

for line in sys.stdin:
    paths, language, is_parallel = json.loads(line)
    model = apart if is_parallel else together

    def transcribe(path: str, model: WhisperModel = model, language: str = language) -> str:
        segments, _ = model.transcribe(path, language, beam_size=1, best_of=1)
        return "".join(segment.text for segment in segments)

    start = time.perf_counter()
    with ThreadPoolExecutor(threads if is_parallel else 1) as pool:
        texts = list(pool.map(transcribe, paths))
    print(json.dumps([time.perf_counter() - start, texts]), flush=True)
