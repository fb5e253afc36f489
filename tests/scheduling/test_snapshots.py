"""Which snapshots of a recurrent state are taken and kept. A state here is as large as 1,600 tokens' KV."""

import functools

import pytest

from tests.scheduling import world as make_believe
from tests.scheduling.world import prompt

STATE = 100
World = functools.partial(make_believe.World, blocks=100 * STATE, state_blocks=STATE)


def run(world, tokens, wanted=1, lookahead=0):
    sequence = world.add(tokens, wanted)
    sequence.lookahead = lookahead
    world.drain()
    return sequence


def hit(world, tokens):
    """What a prompt that starts with these tokens would find."""
    lease = make_believe.Counting([*tokens, -1], 1, 1, b"").lease
    return world.cache.match(lease, len(tokens)).length


@pytest.mark.parametrize("lookahead", [0, 16])
@pytest.mark.parametrize("length", [1, 15, 16, 17, 95, 96, 97, 104])
def test_a_later_turn_loses_under_32_tokens_wherever_it_parts_from_the_reply_or_the_prompts_end(
    length, lookahead
):
    world = World()
    tokens = run(world, prompt(length, 500), 100, lookahead).tokens
    for shared in range(max(0, length - 32), len(tokens)):
        assert shared - 32 < hit(world, tokens[:shared]) <= shared


@pytest.mark.parametrize("length", [96, 97, 104, 105])
def test_the_ends_of_a_prompt_and_its_long_reply_are_kept_in_a_pool_of_five_states(length):
    world = World(blocks=5 * STATE + 40)
    tokens = run(world, prompt(length, 500), 400, lookahead=16).tokens
    for end in (length, len(tokens) - 1):
        assert all(shared - 32 < hit(world, tokens[:shared]) for shared in range(end - 8, end + 1))


def test_a_long_reply_leaves_few_snapshots_and_touches_little_memory():
    world = World(blocks=40 * STATE)
    run(world, prompt(50, 500), 1000, lookahead=16)
    assert world.pool.states_cached <= 10 + 4
    assert max(block for block, _ in world.kv) < 18 * STATE


def test_a_shared_system_prompt_is_a_hit_from_the_third_request_on():
    world = World()
    requests = [run(world, [*prompt(200), *prompt(100, 1000 * number)]) for number in range(1, 5)]
    assert [request.cached_tokens for request in requests] == [0, 0, 192, 192]


def test_it_is_a_hit_even_if_the_first_two_questions_begin_alike():
    world = World()
    questions = [[7, 7, 7, *prompt(100, 1000)], [7, 7, 7, *prompt(100, 2000)], prompt(100, 3000)]
    assert [run(world, [*prompt(190), *words]).cached_tokens for words in questions] == [0, 0, 160]


@pytest.mark.parametrize("chunk", [7, 512])
def test_prompts_that_arrive_together_compute_what_they_share_once(chunk):
    world = World(prefill_chunk_tokens=chunk)
    for number in (1, 2, 3, 3, 3):
        world.add([*prompt(160), *prompt(81, 1000 * number)])
    world.drain()
    assert world.tokens_computed == 160 + 3 * 81 + 2


def test_the_snapshot_that_others_wait_for_is_the_one_to_get_the_last_room():
    world = World(blocks=2 * STATE + 30)
    for number in (1, 2):
        world.add([*prompt(160), *prompt(81, 1000 * number)], wanted=5)
    world.drain()
    assert world.ended[1][0].cached_tokens == 160


def test_a_long_prompt_has_snapshots_at_intervals_that_outlast_a_run_of_short_requests():
    world = World(blocks=8 * STATE, state_blocks=STATE // 2)
    run(world, prompt(2000))
    for number in range(20):
        run(world, prompt(40, 5000 + 100 * number))
    assert [hit(world, prompt(length)) for length in (799, 1000, 2000)] == [0, 800, 1600]


def test_a_small_state_goes_with_every_block():
    for windows in [(), (None,)]:
        world = World(windows=windows, state_blocks=1)
        run(world, prompt(200))
        assert [hit(world, prompt(length)) for length in range(200)] == [n - n % 16 for n in range(200)]


def test_a_hit_in_a_pool_with_room_for_one_state_writes_over_the_snapshot():
    world = World(blocks=2 * STATE + 6)
    run(world, prompt(40))
    again = run(world, [*prompt(40), *prompt(100, 500)], 10)
    assert (again.cached_tokens, again.preempted) == (32, [])


def test_a_snapshot_that_is_held_for_a_first_step_gets_nobody_preempted():
    world = World(blocks=3 * STATE + 2 + 3 + 2, max_batch_tokens=8)
    run(world, prompt(40))
    ahead = world.add(prompt(31, 500), wanted=10)
    behind = world.add([*prompt(32), *prompt(40, 900)])
    world.step()
    assert (world.pool.states_used, world.pool.available) == (3, 0)
    ahead.tokens.extend([1, 2, 3])  # as a grammar might force
    world.drain()
    assert (ahead.preempted, behind.preempted, behind.cached_tokens) == ([], [], 32)


@pytest.mark.parametrize("sequences", [1, 3])
def test_sequences_that_fill_the_pool_run_at_once_without_snapshots(sequences):
    world = World(blocks=sequences * (STATE + 8))
    assert world.cache.longest_sequence(10**6) == (world.pool.size - STATE) * 16
    added = [world.add(prompt(60, 1000 * number), wanted=68) for number in range(sequences)]
    assert len(world.step()) == sequences
    assert world.drain() == added
    assert not any(sequence.preempted for sequence in added)


def test_a_displaced_stream_resumes_near_where_it_was():
    world = World(max_batch=1)
    stream = world.add(prompt(50), wanted=200)
    for _ in range(150):
        world.step()
    world.add([1], priority=3)
    world.drain()
    assert stream.preempted
    assert world.tokens_computed < 250 + 32


def test_a_sequence_that_is_not_to_be_kept_leaves_no_snapshot():
    world = World()
    sequence = world.add(prompt(50), wanted=200)
    for _ in range(150):
        world.step()
    world.end(sequence, "abort", keep=False)
    assert world.pool.cached == 0
