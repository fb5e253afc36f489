"""From settings to a loaded engine."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from cism_core import Engine, SettingError
from cism_server.settings import Settings

Progress = Callable[[str, float], None]  # a stage, and the fraction of it that is done


def load_engine(model: str, settings: Settings, progress: Progress | None = None) -> Engine:
    return Engine.from_pretrained(
        model,
        precision=settings.precision,
        act_precision=settings.act_precision,
        threads=settings.threads,
        revision=settings.revision,
        local_files_only=settings.local_files_only,
        kernel=settings.kernel,
        random_weights=settings.random_weights,
        progress=progress,
        **engine_options(settings),
    )


def engine_options(settings: Settings) -> dict[str, Any]:
    """The options that are set, of those that `Engine.configure` takes."""
    options = {
        "context_length": settings.context_length,
        "chat_template": settings.chat_template and _read_template(settings.chat_template),
        "kv_cache_mb": settings.kv_cache_mb,
        "max_batch": settings.max_batch,
        "max_batch_tokens": settings.max_batch_tokens,
        "prefill_chunk_tokens": settings.prefill_chunk_tokens,
        "max_wait": settings.max_wait,
        "queue_timeout": settings.queue_timeout,
        "prefix_cache": False if settings.no_prefix_cache else None,
        "spec_k": settings.spec_k,
    }
    return {name: value for name, value in options.items() if value is not None}


@contextmanager
def terminal_progress() -> Iterator[Progress]:
    """Shows a bar for each stage of a load that takes more than a moment."""
    bars: dict[str, Any] = {}

    def show(stage: str, fraction: float) -> None:
        if stage not in bars:
            from tqdm import tqdm  # a warm start reports nothing, and is spared the import

            close()
            bars[stage] = tqdm(desc=stage, total=1.0, delay=1, mininterval=0.5, bar_format=_BAR)
        bars[stage].update(fraction - bars[stage].n)

    def close() -> None:
        while bars:
            bars.popitem()[1].close()

    try:
        yield show
    finally:
        close()


_BAR = "{desc}: {percentage:3.0f}%|{bar:30}| {elapsed}<{remaining}"


def _read_template(value: str) -> str:
    if "{{" in value or "{%" in value:
        return value
    try:
        return Path(value).read_text(encoding="utf-8-sig")
    except (OSError, UnicodeDecodeError) as error:
        raise SettingError(f"cannot read --chat-template: {error}") from None
