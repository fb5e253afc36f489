"""Writes the reference values of the larger published models: all, or those that are named."""

import sys

import torch

from tests import reference
from tests.reference.make import real_values, write

TOKENS = {"granite-moe": 1030, "smollm3": 120}

if __name__ == "__main__":
    for name in sys.argv[1:] or reference.PUBLISHED_MODELS:
        with torch.no_grad():
            write("published", {name: real_values(reference.PUBLISHED_MODELS[name], TOKENS[name])})
