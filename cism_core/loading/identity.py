"""Names a checkpoint's contents without reading its weights.

Packed files and fingerprints are keyed by this text, so it is frozen: the words in it are a format, and no
longer the names of classes. A setting that is added later appears only where it differs from its default.
"""

import hashlib
import re
from pathlib import Path

from cism_core.spec.architecture import Architecture
from cism_core.spec.layers import Layer, TwoWayAttention

FileVersion = str | tuple[str, int, int] | None


def checkpoint_identity(architecture: Architecture, versions: list[FileVersion]) -> str:
    """A hash that changes with the architecture, and with the version of any of its files."""
    names = sorted(architecture.tensors())  # they tell the biases, and the parts that are optional
    facts = f"({spell_architecture(architecture)}, {names!r}, {versions!r})"
    return hashlib.sha256(facts.encode()).hexdigest()


def spell_architecture(model: Architecture) -> str:
    """The settings that the names of the tensors do not tell."""
    layers = ", ".join(map(_spell_layer, model.layers)) + ("," if len(model.layers) == 1 else "")
    return (
        f"Architecture(model_type={model.model_type!r}, vocab_size={model.vocab_size}, "
        f"max_context={model.max_context}, hidden_size={model.hidden_size}, mlp_size={model.mlp_size}, "
        f"heads={model.heads}, kv_heads={model.kv_heads}, head_size={model.head_size}, layers=({layers}), "
        f"norm={model.norm!r}, norm_eps={model.norm_eps!r}, activation={model.activation!r}, "
        f"attention_scale={model.attention_scale!r}, embedding_scale={model.embedding_scale!r}, "
        f"residual_scale={model.residual_scale!r}, logit_scale={model.logit_scale!r})"
        + _spell_later(first_position=model.first_position, token_types=model.token_types)
    )


def _spell_layer(layer: Layer) -> str:
    rope = layer.rope and f"Rope(frequencies={layer.rope.frequencies!r}, magnitude={layer.rope.magnitude!r})"
    return f"Layer(rope={rope}, window={layer.window})" + _spell_later(
        two_way=isinstance(layer.mixer, TwoWayAttention),
        mixer_norm_stays=layer.mixer.norm_stays,
        feed_forward_norm_stays=layer.feed_forward.norm_stays,
    )


def _spell_later(**settings: int) -> str:
    """Settings that the first format lacked, and whose default is zero or false."""
    return "".join(f" {name}={value}" for name, value in settings.items() if value)


def file_version(path: Path) -> FileVersion:
    """Something that changes with a file's contents, without reading them. None if it cannot be reached."""
    try:
        status = path.stat()
    except OSError:
        return None
    path = path.resolve()
    if re.fullmatch(r"[0-9a-f]{40,64}", path.name):  # the Hub's cache names a file by its hash
        return path.name
    return str(path), status.st_size, status.st_mtime_ns
