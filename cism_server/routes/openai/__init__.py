"""The OpenAI endpoints. `generation` does the work; the others translate to and from it."""
