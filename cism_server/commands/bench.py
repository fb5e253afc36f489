"""`cism bench`: the automatic benchmark, without a server."""

import argparse
import asyncio
from collections.abc import Callable

import msgspec

from cism_core import SettingError
from cism_server.commands.options import add_option, add_switch, integers
from cism_server.measure.sweep import Plan, SweepResult, sweep
from cism_server.serving.loading import terminal_progress
from cism_server.serving.recipe import Recipe
from cism_server.settings import add_options, read_settings


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_option(parser, "--max-tokens", int, "N", "tokens to decode in each trial (default: 64)")
    add_option(
        parser, "--thread-sweep", integers, "N,N", "thread counts (default: 1, 2, 4... up to --threads)"
    )
    add_option(parser, "--spec-sweep", integers, "N,N", "draft lengths (default: 0,2,4,8,12,16)")
    add_switch(parser, "--no-act-sweep", "do not compare int8 and fp32 activations")
    add_switch(parser, "--include-torch", "time transformers too, in this Python or in $CISM_TORCH_PYTHON")
    add_switch(parser, "--compile", "the same, through torch.compile")
    add_switch(parser, "--json", "print JSON")
    model = ("precision", "act_precision", "revision", "local_files_only", "random_weights")
    add_options(parser, *model, "threads", "kernel")


def run(arguments: argparse.Namespace) -> int:
    try:
        plan = msgspec.convert(vars(arguments) | {"bench_act_int8": not arguments.no_act_sweep}, Plan)
    except msgspec.ValidationError as error:
        raise SettingError(f"invalid option: {error}") from None
    recipe = Recipe(arguments.model, arguments.model, read_settings(arguments))
    with terminal_progress() as progress:
        result = asyncio.run(sweep(recipe, plan, _call, progress))
    print(msgspec.json.format(msgspec.json.encode(result).decode()) if arguments.json else _table(result))
    return 0


async def _call(function: Callable[[], object]) -> object:
    await asyncio.sleep(0)  # where Ctrl-C takes effect
    return function()


def _table(result: SweepResult) -> str:
    lines = [
        f"{result.model} at {result.precision}, kernel {result.kernel}, {result.threads} threads: "
        f"{result.prompt_tokens} tokens in, {result.max_tokens} out\n",
        f"{'sweep':15}{'setting':22}{'prefill/s':>10}{'decode/s':>10}{'drafts kept':>13}",
    ]
    for trial in result.trials:
        kept = "" if trial.spec_accept_rate is None else f"{trial.spec_accept_rate:.0%}"
        mark = "  fastest" if result.best[trial.sweep] == trial.setting else ""
        speeds = f"{trial.prefill_tokens_per_second:10,.0f}{trial.decode_tokens_per_second:10,.1f}"
        lines.append(f"{trial.sweep:15}{trial.setting:22}{speeds}{kept:>13}{mark}".rstrip())
    return "\n".join([*lines, "", *result.notes]).rstrip()
