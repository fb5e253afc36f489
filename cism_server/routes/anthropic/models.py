"""Models as Anthropic's clients list them."""

from datetime import UTC, datetime
from typing import Literal, Self

import msgspec


class AnthropicModel(msgspec.Struct, tag="model"):
    """A model. Its limits are known once it is loaded."""

    id: str
    display_name: str
    created_at: datetime
    max_input_tokens: int | None
    max_tokens: int | None
    lifecycle: Literal["active"] = "active"

    @classmethod
    def of(cls, name: str, created: int, context_length: int | None) -> Self:
        """The prompt and the reply share the context, so that is the limit of each."""
        return cls(name, name, datetime.fromtimestamp(created, UTC), context_length, context_length)


class AnthropicModelPage(msgspec.Struct):
    """All the models, on one page."""

    data: list[AnthropicModel]
    first_id: str | None
    last_id: str | None
    has_more: bool = False

    @classmethod
    def of(cls, models: list[AnthropicModel]) -> Self:
        """The page that holds `models`."""
        return cls(models, models[0].id, models[-1].id) if models else cls([], None, None)
