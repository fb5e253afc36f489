"""What the families that see have in common: how a picture is laid out in a prompt, and cut into patches."""

from typing import TYPE_CHECKING, Annotated, Any, ClassVar, NamedTuple

import msgspec
import numpy as np
from numpy.typing import NDArray

from cism_core.api.errors import ModelError
from cism_core.media.modality import Modality, Rows
from cism_core.models.config import HeadSize, Positive, Size, activation_named
from cism_core.models.layers import Layer, Mlp, Rope, TwoWayAttention
from cism_core.text.picture_marks import PictureMarks

if TYPE_CHECKING:
    from PIL.Image import Image

Pixels = NDArray[np.uint8]  # (height, width, 3)
Side = Annotated[int, msgspec.Meta(gt=0, le=4096)]
Depth = Annotated[int, msgspec.Meta(gt=0, le=256)]
LAYER_BIASES = frozenset({"attention_norm", "query", "key", "value", "output", "mlp_norm", "up", "down"})


class Colours(msgspec.Struct, frozen=True, kw_only=True):
    """The settings of transformers' image processors that turn bytes into floats."""

    do_rescale: bool = True
    rescale_factor: Positive = 1 / 255
    do_normalize: bool = True
    image_mean: tuple[float, float, float] = (0.5, 0.5, 0.5)
    image_std: tuple[Positive, Positive, Positive] = (0.5, 0.5, 0.5)
    resample: Annotated[int, msgspec.Meta(ge=0, le=5)] = 3  # Pillow's number for a filter: this is bicubic

    def floats(self, pixels: Pixels) -> Rows:
        """The pixels as the tower was trained to see them."""
        levels = (np.arange(256) * (self.rescale_factor if self.do_rescale else 1)).astype(np.float32)
        table: NDArray[Any] = np.stack([levels] * 3, axis=1)
        if self.do_normalize:
            table = (table - np.array(self.image_mean, np.float32)) / np.array(self.image_std, np.float32)
        return table[pixels, np.arange(3)]


class Layout(NamedTuple):
    """How a picture of some size is shown to a model. Its pixels are not needed to know this."""

    text: str  # what stands for it in the prompt
    grids: list[tuple[int, int]]  # the rows and the columns of tokens that each of its tiles gives
    sizes: list[tuple[int, int]]  # each width and height that it is resized to, in turn


class Vision(Modality, frozen=True, kw_only=True):
    """A tower for pictures."""

    marks: ClassVar[PictureMarks]
    colours: Colours
    patch_size: int

    def lay_out(self, width: int, height: int, low_detail: bool) -> Layout:
        """With `low_detail`, the layout has the fewest tokens that the model allows."""
        raise NotImplementedError

    def tiles(self, image: "Image", layout: Layout) -> list[Pixels]:
        """The inputs of the tower: one for each of `layout.grids`."""
        return [np.asarray(self.resized(image, layout.sizes))]

    def resized(self, image: "Image", sizes: list[tuple[int, int]]) -> "Image":
        """The image after being resized to each of these in turn."""
        for size in sizes:
            image = image.resize(size, self.colours.resample)
        return image

    def patches(self, pixels: Pixels) -> Rows:
        """(rows, columns, 3, patch_size, patch_size). Pixels beyond the last whole patch are dropped."""
        size = self.patch_size
        rows, columns = pixels.shape[0] // size, pixels.shape[1] // size
        floats = self.colours.floats(pixels[: rows * size, : columns * size])
        return floats.reshape(rows, size, columns, size, 3).transpose(0, 2, 4, 1, 3)


def squares(rows: Rows, columns: int, side: int) -> Rows:
    """Gathers a grid's rows into squares of neighbours: (squares, side * side, width)."""
    grid = rows.reshape(-1, side, columns // side, side, rows.shape[1]).transpose(0, 2, 1, 3, 4)
    return np.ascontiguousarray(grid).reshape(-1, side * side, rows.shape[1])


def pooled(rows: Rows, columns: int, side: int) -> Rows:
    """The mean of each square of neighbours."""
    means: Rows = squares(rows, columns, side).sum(axis=1) / np.float32(side * side)
    return means


def axial_rope(head_size: int, theta: float, axes: tuple[int, int]) -> Rope:
    """Turns half of a head's pairs of channels with one coordinate, and half with the other."""
    if head_size % 4:
        raise ModelError("the heads of its vision_config must have a multiple of 4 channels")
    count = head_size // 4
    frequencies = tuple(float(np.float32(theta ** (-pair / count))) for pair in range(count))
    return Rope(frequencies * 2, axes=(axes[0],) * count + (axes[1],) * count)


def plain_layer(width: int, heads: HeadSize, mlp_size: Size, activation: str, **attention: Any) -> Layer:
    """A layer of a vision transformer, with as many keys as queries and an MLP without a gate."""
    if width % heads:
        raise ModelError("the width of its tower must be a multiple of its heads")
    size = width // heads
    mixer = TwoWayAttention(heads=heads, kv_heads=heads, head_size=size, scale=size**-0.5, **attention)
    return Layer(mixer, Mlp(size=mlp_size, activation=activation_named(activation), gated=False))


def rope_theta(section: dict[str, Any] | None, default: float) -> float:
    """The base of a tower's rope."""
    return msgspec.convert((section or {}).get("rope_theta", default), Positive)
