"""Builds all that follows from an engine's options."""

from dataclasses import dataclass
from pathlib import Path

from cism_core.api.chunks import BLOCK_SIZE
from cism_core.api.errors import SettingError
from cism_core.api.options import Capability, EngineInfo, EngineOptions
from cism_core.cache.block_files import BlockFiles
from cism_core.cache.disk import DiskTier
from cism_core.cache.manager import CacheManager
from cism_core.cache.states import StateSize
from cism_core.engine.pictures import vision_of
from cism_core.engine.pooling import PoolPreparer
from cism_core.engine.preparation import Preparer
from cism_core.engine.transcription import Transcriber
from cism_core.media.whisper import Hearing
from cism_core.runtime.fingerprint import fingerprint_of
from cism_core.runtime.memory import cache_blocks, draft_blocks, whole_block_bytes
from cism_core.runtime.model import Model
from cism_core.scheduling.pacing import Pacer
from cism_core.scheduling.scheduler import Scheduler
from cism_core.sources.checkpoint import Checkpoint
from cism_core.speculation.costs import MAX_ROWS, StepCosts
from cism_core.speculation.draft_model import DraftModel
from cism_core.speculation.drafter import STEP_TOKENS, Drafter
from cism_core.speculation.proposer import Proposer
from cism_core.text.chat import ChatTemplate
from cism_core.text.infill import infill_marks

_MB = 2**20


@dataclass(frozen=True, kw_only=True)
class Parts:
    """What an engine has beside its model. It is replaced whole when the options change."""

    options: EngineOptions
    context_length: int
    capabilities: tuple[Capability, ...]
    fingerprint: str
    notices: tuple[str, ...]
    template: ChatTemplate
    preparer: Preparer
    pool_preparer: PoolPreparer | None
    transcriber: Transcriber | None
    draft: DraftModel | None
    cache: CacheManager
    scheduler: Scheduler
    proposer: Proposer


def build_parts(
    checkpoint: Checkpoint,
    model: Model,
    draft: DraftModel | None,
    files: BlockFiles | None,
    options: EngineOptions,
) -> Parts:
    """Replaces the model's KV pool, once nothing else can fail. Raises `SettingError`."""
    source, tool_source = _template_sources(checkpoint, options.chat_template)
    template, pooler = _template(checkpoint, options.chat_template), checkpoint.pooler
    wanted, num_blocks = _wanted_context(checkpoint, options), cache_blocks(model, options)
    vision, step_tokens = vision_of(checkpoint), options.step_tokens
    if vision and model.architecture.sees_whole_pictures:
        step_tokens = max(step_tokens, vision.most_tokens)
    cache = _new_cache(model, num_blocks, step_tokens)
    context_length = cache.longest_sequence(wanted)
    drafter, hearing = None, checkpoint.tower and checkpoint.tower.modality
    transcriber = Transcriber(checkpoint, hearing) if isinstance(hearing, Hearing) else None
    if transcriber and context_length < wanted:
        raise SettingError(f"The KV cache must hold {wanted:,} positions to transcribe: raise kv_cache_mb.")
    if draft:
        blocks = draft_blocks(draft.model, model, num_blocks, context_length)
        drafter = Drafter(draft, model, _new_cache(draft.model, blocks, STEP_TOKENS))
    memory = model.allocate_kv(num_blocks)
    if model.tower:
        model.tower.forget()
    if files:
        cache.disk = DiskTier(files, memory, cache.pool)

    notices = checkpoint.notices
    if options.draft_model and not draft:
        notices += ("It generates no text, so it has no use for the draft model.",)
    if context_length < wanted:
        notices += (
            f"The context is clamped from {wanted:,} to {context_length:,} tokens, which is all that the KV "
            "cache holds. Raise --kv-cache-mb for more.",
        )
    text = checkpoint.text
    weights_read = model.architecture.weights_read(MAX_ROWS)
    return Parts(
        options=options,
        context_length=context_length,
        capabilities=_capabilities(checkpoint, template),
        # It changes with the model's logits, and with all that turns a request into tokens or ends a reply.
        fingerprint=fingerprint_of(
            *(
                model.fingerprint,
                text.tokenizer_digest,
                sorted(text.eos_ids),
                sorted(text.sampling_defaults.items()),
            ),
            *(ascii((source, tool_source)), template.call_tokens, options.thinking_budget, pooler),
            *([text.suppressed_ids, text.alignment_heads] if transcriber else []),
        ),
        notices=notices,
        template=template,
        preparer=Preparer(checkpoint, context_length),
        pool_preparer=PoolPreparer(checkpoint, pooler, context_length) if pooler else None,
        transcriber=transcriber,
        draft=draft,
        cache=cache,
        scheduler=Scheduler(cache, options, _first_pacer(model, weights_read)),
        proposer=Proposer(StepCosts(weights_read), drafter),
    )


def open_prompt_files(checkpoint: Checkpoint, model: Model, options: EngineOptions) -> BlockFiles | None:
    """The folder of the prompt cache on disk, if the model is to have one."""
    if not options.prompt_cache_dir or model.architecture.is_encoder or model.architecture.memory_length:
        return None
    folder = Path(options.prompt_cache_dir).expanduser().absolute()
    return BlockFiles(folder, int(options.prompt_cache_mb * _MB), model.fingerprint, checkpoint.source)


def capabilities_of(checkpoint: Checkpoint, chat_template: str | None = None) -> tuple[Capability, ...]:
    """What an engine of this checkpoint would be able to do. Reads no weights."""
    return _capabilities(checkpoint, _template(checkpoint, chat_template))


def engine_info(checkpoint: Checkpoint, model: Model, parts: Parts) -> EngineInfo:
    """What an engine of this model and these parts reports about itself."""
    measured = None if checkpoint.rounded else model.measurement
    return EngineInfo(
        model_id=checkpoint.model_id,
        revision=checkpoint.revision,
        architecture=model.architecture.model_type,
        random_weights=checkpoint.random_weights,
        precision=model.precision,
        act_precision=model.act_precision,
        kv_precision=model.kv_precision,
        quantization=model.quantization,
        kernel=model.kernel,
        threads=model.threads,
        fingerprint=parts.fingerprint,
        weight_bytes=model.weight_bytes,
        weight_mb=round(model.weight_bytes / _MB, 1),
        kv_bytes_per_token=model.kv_bytes_per_token,
        context_length=parts.context_length,
        block_size=BLOCK_SIZE,
        num_blocks=parts.cache.num_blocks,
        max_batch_tokens=parts.options.max_batch_tokens,
        prefill_chunk_tokens=parts.options.prefill_chunk_tokens,
        notices=parts.notices,
        draft_model=parts.draft.model_id if parts.draft else None,
        capabilities=parts.capabilities,
        state_bytes=model.state_bytes,
        cache_bytes=parts.cache.num_blocks * whole_block_bytes(model),
        labels=checkpoint.pooler.labels if checkpoint.pooler else (),
        divergence=measured.divergence if measured else None,
        divergence_metric=measured.metric if measured else None,
    )


def _template_sources(checkpoint: Checkpoint, given: str | None) -> tuple[str | None, str | None]:
    """The default template, and the one for tools. One that is given replaces both."""
    return (given, None) if given else (checkpoint.text.chat_template, checkpoint.text.tool_template)


def _template(checkpoint: Checkpoint, given: str | None) -> ChatTemplate:
    source, tool_source = _template_sources(checkpoint, given)
    vision = vision_of(checkpoint)
    return ChatTemplate(source, checkpoint.text.tokenizer, tool_source, vision.marks if vision else None)


def _capabilities(checkpoint: Checkpoint, template: ChatTemplate) -> tuple[Capability, ...]:
    if checkpoint.architecture.memory_length:
        return ("transcription",)
    generating: list[Capability] = ["completion", *template.capabilities]
    if infill_marks(checkpoint.text.tokenizer):
        generating.append("infill")
    return (
        *(generating if checkpoint.architecture.has_head else ()),
        *([checkpoint.pooler.purpose] if checkpoint.pooler else []),
    )


def _wanted_context(checkpoint: Checkpoint, options: EngineOptions) -> int:
    longest = checkpoint.architecture.max_context
    if checkpoint.architecture.memory_length:  # a window takes what it takes
        return longest
    if checkpoint.pooler and not checkpoint.architecture.has_head:
        # A higher limit is no mistake: it may be meant for a chat model that is served beside this one.
        return min(options.context_length or longest, checkpoint.pooler.max_length)
    if (options.context_length or 0) > longest:
        raise SettingError(f"context_length must be at most the model's {longest}.")
    return options.context_length or longest


def _new_cache(model: Model, num_blocks: int, step_tokens: int) -> CacheManager:
    state = StateSize(model.state_blocks, model.state_bytes) if model.state_blocks else None
    return CacheManager(num_blocks, model.cache_windows, step_tokens, state)


def _first_pacer(model: Model, weights_read: list[float]) -> Pacer:
    """Makes a pacer with a cautious guess from the model's multiplications. A long step corrects it."""
    matrices = model.architecture.multiplications_per_token
    # Attention multiplies floats, so it is slower than the matrices.
    attention = 2.5 * model.architecture.multiplications_per_position
    return Pacer(
        seconds_per_token=matrices / 50e9,
        crossover=matrices / max(attention, 1),
        weights_read=weights_read,
        readout_cost=model.architecture.readout_cost,
    )
