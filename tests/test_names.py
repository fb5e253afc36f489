"""One name means one thing in the whole tree."""

import re
from collections import defaultdict
from pathlib import Path

ROOT = Path(__file__).parent.parent


def test_no_two_python_classes_share_a_name():
    homes = defaultdict(list)
    for path in ROOT.glob("cism_*/**/*.py"):
        for name in re.findall(r"^class _?(\w+)", path.read_text(), re.MULTILINE):
            homes[name].append(str(path.relative_to(ROOT)))
    assert homes["Engine"] == ["cism_core/engine.py"]
    assert {name: paths for name, paths in homes.items() if len(paths) > 1} == {}
