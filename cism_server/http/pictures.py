"""What the server does for a conversation's pictures before the engine reads them: room, and fetching."""

import asyncio
from collections.abc import Collection, Iterator, Sequence
from fnmatch import fnmatchcase
from typing import Any

import aiohttp
from yarl import URL

from cism_core import PictureError
from cism_core.api.params import MAX_PICTURE_BYTES, MAX_PICTURES
from cism_core.text.messages import is_picture
from cism_server.requests.job import Job
from cism_server.version import package_version

Messages = Sequence[dict[str, Any]]

FETCH_SECONDS = 30  # for all of a request's pictures
MAX_FETCHED_BYTES = 64 * 2**20  # the same
_MOST_REDIRECTS = 5
_REDIRECTS = (301, 302, 303, 307, 308)


def picture_parts(messages: Messages) -> Iterator[dict[str, Any]]:
    """The parts of messages that are pictures. Routes give each a `place` and an `image_url`."""
    for message in messages:
        if isinstance(message.get("content"), list):
            yield from filter(is_picture, message["content"])


def picture_bytes(messages: Messages) -> int:
    """How much of a body its pictures took."""
    return sum(len(part["image_url"]) for part in picture_parts(messages))


async def admit_pictures(job: Job, messages: Messages, hosts: Collection[str]) -> None:
    """Waits for room to hold the pictures, and replaces each address with the bytes that it gives.

    A model that cannot see needs neither, since it is told that pictures were left out.
    """
    parts = list(picture_parts(messages))
    if not parts or len(parts) > MAX_PICTURES or not job.model.can_do("vision"):
        return
    remote = [
        part for part in parts if part["image_url"].lstrip()[:8].lower().startswith(("http:", "https:"))
    ]
    for part in remote:
        _checked(part["image_url"].strip(), hosts, part["place"])
    await job.reserve_media(len(parts), MAX_FETCHED_BYTES if remote else 0)
    if remote:
        await job.wait_for(_fetch_all(remote, hosts))


async def _fetch_all(parts: list[dict[str, Any]], hosts: Collection[str]) -> None:
    left, deadline = MAX_FETCHED_BYTES, asyncio.get_running_loop().time() + FETCH_SECONDS
    headers = {"User-Agent": f"cism/{package_version()}", "Accept-Encoding": "identity"}
    async with aiohttp.ClientSession(
        headers=headers, cookie_jar=aiohttp.DummyCookieJar(), auto_decompress=False
    ) as session:
        for part in parts:
            try:
                async with asyncio.timeout_at(deadline):
                    part["image_url"] = await _fetch(session, part, hosts, min(left, MAX_PICTURE_BYTES))
            except TimeoutError:
                raise _refusal(part["place"], f"it did not arrive within {FETCH_SECONDS} s") from None
            except aiohttp.ClientError as error:
                raise _refusal(part["place"], f"fetching it failed ({type(error).__name__})") from None
            left -= len(part["image_url"])


async def _fetch(
    session: aiohttp.ClientSession, part: dict[str, Any], hosts: Collection[str], most: int
) -> bytes:
    place = part["place"]
    url = _checked(part["image_url"].strip(), hosts, place)
    for _ in range(_MOST_REDIRECTS + 1):
        async with session.get(url, allow_redirects=False) as response:
            if response.status in _REDIRECTS and "Location" in response.headers:
                url = _checked(response.headers["Location"], hosts, place, url)
                continue
            if response.status != 200:
                raise _refusal(place, f"its host answered {response.status}")
            data = bytearray()
            async for piece in response.content.iter_any():
                data += piece
                if max(len(data), response.content_length or 0) > most:
                    limits = f"{MAX_PICTURE_BYTES >> 20} MiB a file, or {MAX_FETCHED_BYTES >> 20} MiB in all"
                    raise _refusal(place, f"it is over the limit of {limits}")
            return bytes(data)
    raise _refusal(place, f"it was redirected more than {_MOST_REDIRECTS} times")


def _checked(address: str, hosts: Collection[str], place: str, redirected_from: URL | None = None) -> URL:
    """The URL, if the operator has allowed its host."""
    try:
        url = redirected_from.join(URL(address)) if redirected_from else URL(address)
        names = [url.raw_host or "", url.host or "", f"{url.host_subcomponent}:{url.port}"]
    except ValueError:
        raise _refusal(place, "its address is not valid") from None
    is_allowed = any(
        host.lower() in names or (host.startswith("*") and fnmatchcase(names[0], host.lower()))
        for host in hosts
    )
    if url.scheme not in ("http", "https") or not url.host or not is_allowed:
        what = "it redirects to a host" if redirected_from else "it is at a host"
        advice = "Send it in a base64 `data:` URL, or have the server's operator name the host"
        raise _refusal(place, f"{what} that the server does not fetch from. {advice} in --allow-media-host")
    return url


def _refusal(place: str, reason: str) -> PictureError:
    return PictureError(f"The picture at `{place}` cannot be read: {reason}.", place)
