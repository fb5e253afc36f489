"""`cism ps` and `cism stop`, which ask a running server."""

import argparse
import asyncio
from datetime import UTC, datetime
from typing import Any

import aiohttp
from yarl import URL

from cism_core import SettingError
from cism_core.store.presets import find_preset
from cism_server.commands.flags import serve_options
from cism_server.commands.listing import megabytes
from cism_server.settings import Settings

OPTIONS = serve_options("host", "port", "api_key")
_TIMEOUT = aiohttp.ClientTimeout(total=90, connect=5)  # an unload may first save prompts


def run_ps(arguments: argparse.Namespace, values: dict[str, Any]) -> None:
    """Prints a line for each loaded model."""
    rows = [("MODEL", "PRECISION", "MEMORY", "CONTEXT", "UNTIL")]
    for model in asyncio.run(_ask(values, "/api/ps"))["models"]:
        left = (datetime.fromisoformat(model["expires_at"]) - datetime.now(UTC)).total_seconds()
        until = "stopped" if left > 1e9 else f"{max(left, 0):,.0f} s from now"
        name, precision = model["name"].removesuffix(":latest"), model["details"]["quantization_level"]
        rows.append((name, precision, megabytes(model["size"]), f"{model['context_length']:,}", until))
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        print("  ".join(map(str.ljust, row, widths)).rstrip())


def run_stop(arguments: argparse.Namespace, values: dict[str, Any]) -> None:
    """Unloads a model, or a name's base."""
    preset = find_preset(arguments.model)
    reply = asyncio.run(
        _ask(values, "/v1/models/unload", {"model": preset.base if preset else arguments.model})
    )
    print(f"Stopped {reply['model']}")


async def _ask(values: dict[str, Any], path: str, body: object = None) -> Any:
    defaults = Settings()
    host, port = values.get("host", defaults.host), values.get("port", defaults.port)
    headers = {"Authorization": f"Bearer {keys[0]}"} if (keys := values.get("api_key")) else {}
    try:
        url = URL.build(
            scheme="http", host="localhost" if host in ("0.0.0.0", "::") else host, port=port, path=path
        )
        async with aiohttp.request(
            "POST" if body else "GET",
            url,
            json=body,
            headers=headers,
            timeout=_TIMEOUT,
            allow_redirects=False,
        ) as response:
            reply = await response.json()
    except (aiohttp.ClientError, TimeoutError, ValueError):
        raise SettingError(f"No CISM answers on {host}, port {port}; see --host and --port.") from None
    if error := reply.get("error"):
        raise SettingError(error if isinstance(error, str) else error["message"])
    return reply
