"""Models, admission and the making of replies. Nothing here knows a protocol."""
