"""From the pictures of a conversation to the spans of its prompt."""

import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from hashlib import blake2b
from typing import TYPE_CHECKING, NamedTuple

from cism_core.api.errors import PictureError
from cism_core.api.params import MAX_PICTURES, MAX_PROMPT_PIXELS
from cism_core.api.spans import Span
from cism_core.media.vision import Layout, Vision
from cism_core.sources.checkpoint import Checkpoint
from cism_core.text.messages import PicturePart

if TYPE_CHECKING:
    from cism_core.media.pictures import Picture


class _Shown(NamedTuple):
    part: PicturePart
    picture: "Picture"
    layout: Layout


def vision_of(checkpoint: Checkpoint) -> Vision | None:
    """The model's tower, if that reads pictures and the tokenizer has the tokens that show them."""
    vision, text = checkpoint.tower and checkpoint.tower.modality, checkpoint.text
    if not isinstance(vision, Vision):
        return None
    ids = (text.tokenizer.added_ids.get(token, text.token_count) for token in vision.marks.tokens)
    return vision if max(ids) < text.token_count else None


class PromptPictures:
    """The pictures of one prompt. Their headers give its length, so none is decoded unless it fits."""

    def __init__(self, checkpoint: Checkpoint, vision: Vision, cancel: threading.Event | None) -> None:
        self._vision = vision
        self._filler = checkpoint.text.tokenizer.added_ids[vision.marks.filler]
        self._two_way = checkpoint.architecture.sees_whole_pictures
        self._cancel = cancel
        self._shown: list[_Shown] = []

    def lay_out(self, parts: Sequence[PicturePart]) -> list[str]:
        """Reads the headers of the pictures, in the prompt's order. Gives the text that stands for each."""
        from cism_core.media.pictures import Picture

        if len(parts) > MAX_PICTURES:
            raise PictureError(
                f"There are {len(parts)} pictures, over the limit of {MAX_PICTURES}.", "messages"
            )
        pixels = 0
        for part in parts:
            with _naming(part):
                picture = Picture(part.source)
                pixels += picture.size[0] * picture.size[1]
                if pixels > MAX_PROMPT_PIXELS:
                    raise PictureError(f"it takes the prompt past {MAX_PROMPT_PIXELS // 10**6} megapixels")
                self._shown.append(
                    _Shown(part, picture, self._vision.lay_out(*picture.size, part.low_detail))
                )
        return [shown.layout.text for shown in self._shown]

    def spans(self, ids: Sequence[int], dropped: int) -> tuple[list[Span], int]:
        """Decodes the pictures of a prompt whose first tokens are to be dropped.

        Gives their spans in what is left, and how many tokens to drop so as to cut no tile in two.
        """
        if ids.count(self._filler) != sum(r * c for shown in self._shown for r, c in shown.layout.grids):
            raise PictureError("The chat template writes a picture's tokens where there is none.", "messages")
        spans, end = [], 0
        for part, picture, layout in self._shown:
            places = []
            for rows, columns in layout.grids:
                start = ids.index(self._filler, end)
                end = start + rows * columns
                dropped = end if start < dropped < end else dropped
                places.append((start, end, columns))
            if end <= dropped:
                continue
            with _naming(part), picture.decoded(self._cancel) as image:
                tiles = self._vision.tiles(image, layout)
                del image
            for (start, stop, columns), tile in zip(places, tiles, strict=True):
                if start >= dropped:
                    digest = blake2b(tile.data, digest_size=16, person=b"%d" % tile.shape[1]).digest()
                    place = start - dropped, stop - dropped
                    spans.append(
                        Span(*place, None, columns, digest=digest, inputs=tile, two_way=self._two_way)
                    )
        return spans, dropped


@contextmanager
def _naming(part: PicturePart) -> Iterator[None]:
    try:
        yield
    except PictureError as error:
        raise PictureError(f"The picture at `{part.place}` cannot be read: {error}.", part.place) from None
