"""Forking happens in a process of its own, which has none of the test runner's threads."""

import subprocess
import sys

PROGRAM = """
import os, signal, sys, threading
from cism_core import Engine

def load():
    return Engine.from_pretrained(sys.argv[1], threads=2, kv_cache_mb=16)

def answer(engine):
    return engine.generate(list(range(200)), 8, temperature=1, seed=0, ignore_eos=True).token_ids

def fork_and_check():
    if not (child := os.fork()):
        signal.alarm(60)  # a child that hangs ends itself
        os._exit(answer(engine) != expected or answer(load()) != expected)
    print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]), answer(engine) == expected)

def keep_busy():
    while not done.is_set():
        assert answer(engine) == expected

engine, done = load(), threading.Event()
expected = answer(engine)
fork_and_check()
threading.Thread(target=keep_busy).start()
try:
    for _ in range(5):
        fork_and_check()
finally:
    done.set()
"""


def test_a_child_can_use_its_parents_engine_or_its_own_even_while_another_thread_generates(tiny_llama):
    command = [sys.executable, "-W", "ignore::DeprecationWarning", "-c", PROGRAM, tiny_llama]
    result = subprocess.run(command, capture_output=True, text=True, timeout=400)
    assert (result.stdout, result.stderr) == ("0 True\n" * 6, "")
