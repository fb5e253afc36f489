"""The `cism` command, but a load at some precision waits for as long as a file of that name is in $GATES.

Tiny models load at once, and the tests need to look at a load that is under way.
"""

import os
import runpy
import time
from pathlib import Path

from cism_server.serving.recipe import Recipe

load = Recipe.load


def gated_load(recipe, progress):
    while Path(os.environ["GATES"], recipe.load_options.precision).exists():
        progress("held", 0.5)
        time.sleep(0.02)
    return load(recipe, progress)


if __name__ == "__main__":
    Recipe.load = gated_load
    runpy.run_module("cism_server", run_name="__main__")
