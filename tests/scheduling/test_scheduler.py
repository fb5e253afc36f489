"""The scheduler against a make-believe KV cache, whose cells hold the prefix that they were computed from."""

import itertools
import random
from array import array
from collections import Counter

import pytest

from cism_core.cache.manager import CacheManager
from cism_core.scheduling.dealing import Limits
from cism_core.scheduling.pacing import Pacer
from cism_core.scheduling.scheduler import Scheduler
from cism_core.scheduling.sequence import SequenceState
from cism_core.spec.chunks import BLOCK_SIZE


class Counting(SequenceState):
    """Ends once it has grown by `wanted` tokens."""

    def __init__(self, tokens, wanted, priority, salt):
        super().__init__(array("i", tokens), priority, salt)
        self.limit = len(self.tokens) + wanted
        self.preempted = []  # at what times

    def cells(self, end):
        return list(itertools.accumulate(self.tokens[:end], lambda *pair: hash(pair), initial=self.salt))[1:]

    def address(self, position):
        return self.lease.block_table[position // BLOCK_SIZE], position % BLOCK_SIZE


class World:
    def __init__(self, blocks=1000, seconds_per_token=1e-6, **limits):
        self.limits = Limits(
            **{"max_batch": 8, "max_batch_tokens": 1024, "prefill_chunk_tokens": 512} | limits
        )
        cache = CacheManager(blocks)
        self.pool = cache.pool
        self.scheduler = Scheduler(cache, self.limits, Pacer(seconds_per_token, crossover=1000))
        self.now, self.kv, self.ended, self.tokens_computed = 0.0, {}, [], 0

    def add(self, tokens, wanted=1, priority=1, salt=b""):
        sequence = Counting(tokens, wanted, priority, salt)
        self.scheduler.add(sequence, self.now)
        return sequence

    def end(self, sequence, reason, keep=True):
        self.scheduler.remove(sequence, keep=keep)
        self.ended.append((sequence, reason))

    def step(self, shared=False):
        self.now += 1
        slots, preempted = self.scheduler.plan(self.now, shared=shared)
        for sequence in preempted:
            sequence.preempted.append(self.now)
        assert len(slots) <= self.limits.max_batch
        assert sum(slot.end - slot.start + slot.room for slot in slots) <= self.limits.max_batch_tokens
        assert all(0 < slot.end - slot.start <= self.limits.prefill_chunk_tokens for slot in slots)
        holders = Counter(
            block for sequence in self.scheduler.running for block in sequence.lease.block_table
        )
        for slot in slots:
            written = slot.sequence.lease.block_table[slot.start // BLOCK_SIZE :]
            assert all(holders[block] == 1 for block in written)
        for slot in slots:
            self._compute(slot)
        self.check_blocks()
        return slots

    def _compute(self, slot):
        sequence, end = slot.sequence, slot.end
        if end == len(sequence.tokens):  # the first half of the draft is right, and the rest leaves rubbish
            end += min(slot.room // 2, sequence.limit - end - 1)
            sequence.tokens.extend(range(len(sequence.tokens), end + 1))
        cells = sequence.cells(end)
        assert [self.kv[sequence.address(position)] for position in range(slot.start)] == cells[: slot.start]
        for position in range(slot.start, slot.end + slot.room):
            self.kv[sequence.address(position)] = cells[position] if position < end else None
        self.tokens_computed += end - slot.start
        self.scheduler.advance(sequence, end)
        sequence.reusable = len(sequence.tokens) - 1
        if len(sequence.tokens) == sequence.limit:
            self.end(sequence, "done")

    def check_blocks(self):
        held = {block for sequence in self.scheduler.running for block in sequence.lease.block_table}
        assert self.pool.used == len(held)
        assert self.pool.used + self.pool.available == self.pool.size
        assert not any(sequence.lease.block_table for sequence in self.scheduler.waiting)

    def drain(self):
        while self.scheduler.running or self.scheduler.waiting:
            assert self.step(), "a step made no progress"
        return [sequence for sequence, _ in self.ended]


def prompt(length, first=0):
    return range(first, first + length)


def test_random_traffic_on_a_tiny_pool_ends_every_request_once_and_leaks_no_block():
    seen = Counter()
    for seed in range(60):
        rng = random.Random(seed)
        world = World(
            blocks=rng.randint(7, 20),
            max_batch=rng.randint(1, 6),
            max_batch_tokens=rng.choice([3, 24, 200]),
            prefill_chunk_tokens=rng.choice([5, 16, 200]),
            max_wait=rng.choice([4, 1000]),
        )
        added = []
        for _ in range(100):
            for _ in range(rng.choice([0, 0, 0, 0, 0, 1, 2])):
                tokens = [*prompt(rng.randint(0, 50), rng.choice([0, 500])), *prompt(rng.randint(1, 20))]
                added.append(
                    world.add(tokens, rng.randint(1, 40), rng.randint(0, 3), rng.choice([b"", b"s"]))
                )
                added[-1].lookahead = rng.choice([0, 4, 16])
            if (live := world.scheduler.running + world.scheduler.waiting) and rng.random() < 0.1:
                world.end(rng.choice(live), "abort", keep=rng.random() < 0.5)
            world.step()

        assert Counter(world.drain()) == Counter(added), seed
        assert sorted(world.pool.allocate() for _ in range(world.pool.size)) == list(range(world.pool.size))
        seen.update(reason for _, reason in world.ended)
        seen.update(preempted=sum(len(s.preempted) for s in added), hit=world.scheduler.prefix_hits)
    assert min(seen[event] for event in ("done", "abort", "preempted", "hit")) > 50


def test_a_later_prompt_reuses_an_earlier_prompt_and_its_output():
    world = World()
    first = world.add(prompt(40, 7), wanted=30)
    world.drain()
    again, salted = world.add([*first.tokens, 1, 2]), world.add([*first.tokens, 1, 2], salt=b"other")
    world.drain()
    assert (first.cached_tokens, again.cached_tokens, salted.cached_tokens) == (0, 64, 0)


def test_the_last_token_of_a_cached_prompt_is_computed_for_its_logits():
    world = World()
    world.add(prompt(32))
    world.drain()
    world.add(prompt(32))
    assert [(slot.start, slot.end) for slot in world.step()] == [(16, 32)]


@pytest.mark.parametrize("chunk", [7, 512])
def test_requests_that_arrive_together_compute_their_prefix_once(chunk):
    world = World(prefill_chunk_tokens=chunk)
    for number in range(6):
        world.add([*prompt(160), 1000 + number], wanted=1, priority=number % 3)
    world.drain()
    assert world.tokens_computed == 160 + 6


def test_the_end_of_a_cached_prompt_is_evicted_before_its_start():
    world = World(blocks=5)
    for tokens in (prompt(65), prompt(33, 500), prompt(65)):
        last = world.add(tokens)
        world.drain()
    assert (last.cached_tokens, world.pool.evictions) == (32, 4)


def test_higher_priorities_go_first_and_equal_ones_in_order():
    world = World(max_batch=1)
    low, first, second, high = (world.add([1], priority=priority) for priority in (0, 1, 1, 3))
    assert world.drain() == [high, first, second, low]


@pytest.mark.parametrize("limit", [{"max_batch": 3}, {"blocks": 3}, {"max_batch_tokens": 3}])
def test_a_higher_priority_displaces_the_lowest_and_newest(limit):
    world = World(**limit)
    running = [world.add([1], wanted=10, priority=priority) for priority in (0, 0, 1)]
    world.step()
    world.add([1], priority=0)
    urgent = world.add([1], priority=2)
    assert urgent in [slot.sequence for slot in world.step()]
    assert [sequence.preempted for sequence in running] == [[], [2], []]


@pytest.mark.parametrize(("length", "preemptions"), [(32, 1), (33, 0)])
def test_nobody_is_displaced_for_a_request_that_would_still_not_fit(length, preemptions):
    world = World(blocks=5)
    world.add(prompt(33), wanted=10, priority=3)
    world.step()
    low = world.add([*prompt(32), 7], wanted=10, priority=0)  # two of its three blocks would stay held
    world.step()
    world.add(prompt(length, 500), priority=2)
    world.step()
    assert len(low.preempted) == preemptions


def test_when_blocks_run_out_the_newest_gives_way_and_finding_its_own_work_is_no_hit():
    world = World(blocks=5)
    old, new = world.add(prompt(30), wanted=10), world.add(prompt(30, 500), wanted=10)
    assert world.drain() == [old, new]
    assert (len(old.preempted), len(new.preempted), new.cached_tokens) == (0, 1, 0)
    assert world.tokens_computed == 2 * 39


def test_small_requests_do_not_overtake_a_large_one_that_waits_for_blocks():
    world = World(blocks=4)
    runner = world.add([1], wanted=10)
    large, small = world.add(prompt(60)), world.add([2])
    assert world.drain() == [runner, large, small]


@pytest.mark.parametrize(("max_wait", "served"), [(5, True), (1000, False)])
def test_waiting_raises_a_request_past_endless_urgent_ones(max_wait, served):
    world = World(max_batch=1, max_wait=max_wait)
    patient = world.add([1], wanted=5, priority=0)
    for _ in range(30):
        world.add([2], priority=3)
        world.step()
    assert ((patient, "done") in world.ended) == served
    assert not patient.preempted


def test_a_request_that_has_risen_does_not_stall_a_stream():
    world = World(max_batch=1, max_wait=2)
    stream, waiter = world.add([1], wanted=20), world.add([2])
    assert world.drain() == [stream, waiter]
    assert not stream.preempted


def prefill(world, speed, shared=False):
    """Each step of a long prompt, where attention costs half as much again as the pacer thinks."""
    long, steps = world.add(prompt(4000, 9000)), []
    while long.lease.computed < 4000:
        slots = world.scheduler.plan(0, shared=shared).slots
        seconds = sum(
            (1 + position / 650) * speed for slot in slots for position in range(slot.start, slot.end)
        )
        world.scheduler.observe(slots, seconds)
        assert slots[-1].sequence is long
        world.scheduler.advance(long, slots[-1].end)
        steps.append((len(slots), slots[-1].end - slots[-1].start, seconds))
    return steps


@pytest.mark.parametrize("speed", [0.0004, 0.003])
def test_chunks_shrink_to_keep_the_gaps_of_a_stream_short(speed):
    world = World(seconds_per_token=0.002)
    world.add([1], wanted=10_000)
    sequences, _, seconds = zip(*prefill(world, speed), strict=True)
    assert set(sequences) == {2}
    assert max(seconds) < 0.25
    assert sum(seconds) / len(seconds) > 0.09


def test_a_lone_prompt_takes_big_chunks_unless_another_model_is_waiting():
    alone, shared = (prefill(World(seconds_per_token=0.0004), 0.0004, shared) for shared in (False, True))
    assert alone[0][1] == 512
    assert len(alone) <= 20
    assert max(seconds for *_, seconds in alone) < 0.5
    assert max(seconds for *_, seconds in shared) < 0.25


SLOW = 0.05  # seconds a token: one stream uses up half of a step


@pytest.mark.parametrize("settings", [{}, {"max_batch_tokens": 64}, {"seconds_per_token": SLOW}])
def test_a_short_prompt_behind_a_long_one_is_answered_within_a_few_steps(settings):
    world = World(**{"seconds_per_token": 0.002} | settings)
    world.add(prompt(4000, 9000))
    world.step()
    short = world.add(prompt(30))
    steps = [world.step() for _ in range(4)]
    assert world.ended == [(short, "done")]
    assert sum(slot.end - slot.start for slot in steps[0]) <= 64  # and they are short steps


def test_a_long_prompt_keeps_half_of_each_step_however_many_short_ones_come():
    world = World(max_batch_tokens=64)
    long = world.add(prompt(640, 9000))
    for number in range(20):
        world.add(prompt(32, 100 * number))
        world.step()
    assert (long, "done") in world.ended


def test_prompts_of_one_length_end_in_turn_and_not_all_at_the_last():
    world = World(max_batch_tokens=64)
    first, _, _ = (world.add(prompt(128, 500 * number)) for number in range(3))
    world.step(), world.step()
    assert world.ended == [(first, "done")]


def test_a_burst_fills_the_batch_on_a_slow_machine():
    world = World(seconds_per_token=SLOW, max_batch=16)
    for number in range(16):
        world.add(prompt(64, 100 * number), wanted=32)
    streams = [sum(slot.end - slot.start == 1 for slot in world.step()) for _ in range(32)]
    assert max(streams) == 16
