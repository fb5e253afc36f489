from cism_core.cache.blocks import BlockPool


def cache(pool, key):
    block = pool.publish(pool.allocate(), key)
    pool.release(block)
    return block


def test_touched_memory_is_used_before_new_and_new_before_the_cache():
    pool = BlockPool(3)
    cached = cache(pool, b"a")
    touched = pool.allocate()
    pool.release(touched)
    assert [pool.allocate() for _ in range(3)] == [touched, 2, cached]
    assert (pool.available, pool.evictions, pool.find(b"a")) == (0, 1, None)


def test_the_least_recently_used_block_is_evicted():
    pool = BlockPool(2)
    first, second = cache(pool, b"a"), cache(pool, b"b")
    pool.hold(first)
    pool.release(first)
    assert pool.allocate() == second
    assert (pool.find(b"a"), pool.find(b"b")) == (first, None)


def test_a_shared_block_is_in_use_until_its_last_holder_leaves():
    pool = BlockPool(1)
    block = pool.publish(pool.allocate(), b"a")
    pool.hold(block)
    pool.release(block, keep=False)
    assert (pool.available, pool.find(b"a")) == (0, block)
    pool.release(block, keep=False)
    assert (pool.available, pool.find(b"a")) == (1, None)


def test_a_duplicate_is_traded_for_the_first_copy():
    pool = BlockPool(2)
    first = cache(pool, b"a")
    assert pool.publish(pool.allocate(), b"a") == first
    assert (pool.used, pool.cached, pool.available) == (1, 0, 1)
