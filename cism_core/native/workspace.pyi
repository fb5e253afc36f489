"""What the forward pass and every kind of layer share."""

STAGE_NAMES: tuple[str, ...]
