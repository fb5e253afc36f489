"""`cism info`: what this machine offers, and what a model would need of it."""

import argparse
from typing import Any

from cism_core import estimate_kv_bytes, kernels, open_checkpoint
from cism_core.api.options import PRECISIONS
from cism_core.host.machine import available_memory, cpu_features, default_threads
from cism_core.runtime.memory import Sizes
from cism_server.commands.flags import serve_options
from cism_server.settings import Settings

_MB = 2**20
OPTIONS = serve_options("kv_precision", "revision", "local_files_only")


def run(arguments: argparse.Namespace, values: dict[str, Any]) -> None:
    """Describes the machine, and the model if one is named."""
    options = Settings.of(values).load_options
    (threads, why), (best, *others), memory = default_threads(), kernels(), available_memory()
    print(f"CPU      {' '.join(cpu_features())}")
    print(f"Kernel   {best}" + (f" (--kernel also takes {', '.join(others)})" if others else ""))
    print(f"Threads  {threads} ({why})")
    print(f"Memory   {memory / _MB:,.0f} MB available")
    if arguments.model is None:
        return

    # With random weights, only the config and the tokenizer are downloaded.
    checkpoint = open_checkpoint(
        arguments.model,
        revision=options.revision,
        local_files_only=options.local_files_only,
        random_weights=True,
    )
    shape = checkpoint.architecture
    pooler = checkpoint.pooler
    context = pooler.max_length if pooler and not shape.has_head else shape.max_context
    purpose = f", for {pooler.purpose}" if pooler else ""
    chosen = f", {options.kv_precision} KV" if options.kv_precision else ""
    print(f"\n{checkpoint.model_id}: {shape.model_type}, context {context:,}{purpose}{chosen}")
    if shape.state_bytes:
        print(
            f"Its state takes {shape.state_bytes / _MB:.3g} MB of the cache for each sequence and snapshot."
        )
    print(f"{'precision':12}{'weights':>12}{'KV, 1,000 tokens':>19}{'KV, full context':>19}")
    precisions = PRECISIONS if shape.writes_text else ("fp32", "int8")
    for precision in [checkpoint.prepared_precision] if checkpoint.prepared_precision else precisions:
        weights = Sizes.of(shape, precision, rounded=checkpoint.rounded).weight_bytes
        kv = "".join(
            f"{estimate_kv_bytes(checkpoint, tokens, precision, options.kv_precision) / _MB:16,.1f} MB"
            for tokens in (1000, context)
        )
        sizes = f"{weights / _MB:9,.1f} MB{kv}"
        print(f"{precision:12}{sizes}{'  too large for this machine' if weights > memory else ''}")
