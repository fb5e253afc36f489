"""Text in and out: tokens, chat templates, decoding, and the formats of tool calls."""
