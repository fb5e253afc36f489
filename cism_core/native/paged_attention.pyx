"""Paged attention: how keys and values are stored, and how queries read them.

Positions are cut into spans at fixed multiples of 256. A query gets a softmax for each span, and merges
them from first to last. A long prompt gives one thread all of a query's spans; a few decoding queries deal
their spans out among the threads. The arithmetic is the same, and so are the bits.
"""

from libc.math cimport INFINITY
from libc.stdint cimport uint16_t
from libc.string cimport memcpy

from cism_core.native.kernels cimport (
    LANES, RUN, SPAN, Product, Span, View, count_of, head_bytes, round_up, soft_cap,
)
from cism_core.native.team cimport parallel_for

from cism_core.models.cache_groups import cache_groups
from cism_core.models.state_layout import state_bytes, strip_bytes

FORMATS = {"fp32": KV_FP32, "fp16": KV_FP16, "int8": KV_INT8}

cdef enum:
    SPAN_BLOCKS = 16
    TILE_ROWS = 48
    # Tasks take this many tiles through one KV head after another. So the keys stay in cache, and a thread
    # mostly has the same tokens as in the stages around.
    BAND = 16
    PIECES = 512  # room for (tile, KV head, span) softmaxes that wait to be merged


cdef struct AttentionPass:
    const PagedAttention *attention
    const Schedule *plan
    LayerCache cache
    float *scratch  # (threads, scratch_stride)
    size_t scratch_stride
    float *out
    size_t out_stride


cdef struct Queries:  # a tile's, for one KV head
    const QueryTile *tile
    int kv_head
    const float *rows  # (tile.rows, width)
    View seen  # by any row
    View views[TILE_ROWS]


cdef size_t bytes_per_head(int head_size, int format) noexcept:
    """What one head's keys and values take in a block."""
    cdef int width = round_up(head_size, LANES)
    if format == KV_INT8:
        return head_bytes(width)
    return 2 * LANES * width * (2 if format == KV_FP16 else 4)


cdef size_t layer_bytes(object shape, int format) except 0:
    return shape.heads * bytes_per_head(shape.head_size, format)


def block_bytes(architecture, str kv_precision):
    sizes = [layer_bytes(shape, FORMATS[kv_precision]) for shape in architecture.caches]
    if not sizes:
        return state_bytes(architecture.states)
    groups = [sum([sizes[index] for index in group.members]) for group in cache_groups(architecture)]
    return max(groups + [strip_bytes(state) for state in architecture.states])


def block_stride(block_bytes):
    # An odd count of cache lines, or one head's blocks would all compete for the same cache sets.
    return block_bytes | 64


def kv_bytes_per_token(architecture, str kv_precision):
    return len(cache_groups(architecture)) * block_bytes(architecture, kv_precision) // LANES


cdef KvPool describe_pool(object architecture, str kv_precision) except *:
    """A pool that has no memory yet."""
    return KvPool(NULL, block_stride(block_bytes(architecture, kv_precision)), FORMATS[kv_precision])


cdef list place_caches(object architecture, int format):
    """The cache group, and the offset in its blocks, of each of the architecture's `caches`."""
    shapes, places = architecture.caches, {}
    for number, group in enumerate(cache_groups(architecture)):
        offset = 0
        for index in group.members:
            places[index] = number, offset
            offset += layer_bytes(shapes[index], format)
    return [places[index] for index in range(len(shapes))]


cdef void prepare_attention(PagedAttention *attention, Arena arena, const Tiles *tiles, const KvPool *pool,
                            object kind, int max_tokens) except *:
    attention.tiles = tiles
    attention.pool = pool
    attention.kv_heads = kind.kv_heads
    attention.group = kind.heads // kind.kv_heads
    attention.head_size = kind.head_size
    attention.width = round_up(kind.head_size, LANES)
    attention.max_tokens = max_tokens
    attention.head_bytes = bytes_per_head(kind.head_size, pool.format)
    attention.schedule.work = <QueryTile *>arena.zeros(max_tokens * attention.group, sizeof(QueryTile))
    attention.queries = <float *>arena.zeros((max_tokens * kind.heads + LANES) * attention.width,
                                             sizeof(float))
    attention.pieces = <float *>arena.zeros(PIECES * softmaxes_size(attention), sizeof(float))


cdef inline size_t softmaxes_size(const PagedAttention *attention) noexcept nogil:
    return TILE_ROWS * (LANES + attention.width)


cdef inline size_t span_scratch(const PagedAttention *attention) noexcept nogil:
    return SPAN * (TILE_ROWS + attention.width // sizeof(float))


cdef size_t attention_scratch(const PagedAttention *attention) noexcept nogil:
    """Floats for one thread: a span's scratch, a tile's softmaxes for one span, and those merged so far."""
    return span_scratch(attention) + 2 * softmaxes_size(attention)


cdef inline const Token *token_of(const PagedAttention *attention, const Schedule *plan,
                                  const QueryTile *tile, int row) noexcept nogil:
    return plan.tokens + tile.first_token + (tile.first_row + row) // attention.group


cdef inline int spans_of(const PagedAttention *attention, const Schedule *plan,
                         const QueryTile *tile) noexcept nogil:
    return token_of(attention, plan, tile, tile.rows - 1).last_visible // SPAN + 1


cdef void schedule_queries(PagedAttention *attention, const Token *tokens, int count,
                           int threads) noexcept nogil:
    """Cuts each run of a sequence's tokens into tiles of query rows, for the slice that is about to run."""
    cdef QueryTile *work = attention.schedule.work
    cdef Schedule plan = Schedule(tokens, work, 0, 0, False)
    cdef int first = 0, end, i, row, rows
    while first < count:
        end = first + 1
        while (end < count and tokens[end].block_tables == tokens[first].block_tables
               and tokens[end].position == tokens[end - 1].position + 1):
            end += 1
        rows = (end - first) * attention.group
        for i in range(count_of(rows, TILE_ROWS)):
            row = i * TILE_ROWS
            work[plan.tiles] = QueryTile(first, row, min(TILE_ROWS, rows - row), plan.spans)
            plan.spans += spans_of(attention, &plan, &work[plan.tiles])
            plan.tiles += 1
        first = end
    plan.split = (plan.tiles < plan.spans and plan.tiles * attention.kv_heads < 8 * threads
                  and plan.spans * attention.kv_heads <= PIECES)
    attention.schedule = plan


cdef inline float *queries_of(const PagedAttention *attention, int token, int kv_head) noexcept nogil:
    """Where a token's scaled, rotated queries belong: those that share a KV head are neighbours."""
    cdef size_t row = (<size_t>kv_head * attention.max_tokens + token) * attention.group
    return attention.queries + row * attention.width


cdef inline char *keys_of(const PagedAttention *attention, const LayerCache *cache, int kv_head,
                          int block) noexcept nogil:
    cdef char *layer = attention.pool.memory + block * attention.pool.block_stride + cache.offset
    return layer + kv_head * attention.head_bytes


cdef void store_heads(const PagedAttention *attention, const LayerCache *cache, const Heads *heads,
                      float *scales) noexcept nogil:
    """Keeps queries, keys and values. It may overwrite them, and `scales`, which has a float for each."""
    cdef int i, head, width = attention.width, slot = heads.token.position % LANES
    cdef int group = attention.group if heads.has_queries else 0
    cdef int keys = heads.count * group, values = keys + heads.count * heads.has_kv  # their first rows
    cdef int block = heads.token.block_tables[cache.cache_group][heads.token.position // LANES]
    cdef bint is_int8 = attention.pool.format == KV_INT8
    cdef float *queries
    cdef char *place
    if is_int8:
        attention.tiles.scale_heads(heads.rows, 2 * values - keys, values, width, scales)
    for head in range(heads.count):
        queries = queries_of(attention, heads.index, heads.first + head)
        place = keys_of(attention, cache, heads.first + head, block)
        if is_int8:
            for i in range(head * group, (head + 1) * group):
                attention.tiles.encode_query(heads.rows + i * width, scales[i], width, queries)
                queries += width
        else:
            memcpy(queries, heads.rows + head * group * width, group * width * sizeof(float))
        if heads.has_kv and is_int8:
            attention.tiles.encode_kv(heads.rows + (keys + head) * width,
                                      heads.rows + (values + head) * width,
                                      scales[keys + head], scales[values + head], width, slot, place)
        elif heads.has_kv:
            store_floats(attention, heads.rows + (keys + head) * width, heads.rows + (values + head) * width,
                         slot, place)


cdef void store_floats(const PagedAttention *attention, const float *key, const float *value, int slot,
                       char *keys) noexcept nogil:
    cdef char *values = keys + attention.head_bytes // 2
    cdef int i, width = attention.width
    cdef uint16_t *row = <uint16_t *>values + slot * width
    if attention.pool.format == KV_FP16:
        attention.tiles.narrow(key, width, row)  # the value's row serves as scratch for a moment
        for i in range(width):
            (<uint16_t *>keys)[i * LANES + slot] = row[i]
        attention.tiles.narrow(value, width, row)
    else:
        for i in range(width):
            (<float *>keys)[i * LANES + slot] = key[i]
        memcpy(<float *>values + slot * width, value, width * sizeof(float))


cdef void attend(Worker *worker, const PagedAttention *attention, const LayerCache *cache,
                 float *scratch, size_t scratch_stride, float *out, size_t out_stride) noexcept nogil:
    """Fills out[token] with (heads, head_size)."""
    cdef const Schedule *plan = &attention.schedule
    cdef AttentionPass job = AttentionPass(attention, plan, cache[0], scratch, scratch_stride, out,
                                           out_stride)
    if plan.split:
        parallel_for(worker, attention.kv_heads * plan.spans, span_task, &job)
    parallel_for(worker, attention.kv_heads * plan.tiles, tile_task, &job)


cdef inline View view_of(const AttentionPass *job, const Token *token) noexcept nogil:
    cdef const LayerCache *cache = &job.cache
    cdef int last = token.position + min(token.last_visible - token.position, cache.ahead)
    return View(max(cache.first, token.position + 1 - cache.window if cache.window else 0),
                min(last, cache.last))


cdef inline View seen_by(const AttentionPass *job, const QueryTile *tile) noexcept nogil:
    """The positions that any of a tile's rows sees. Blocks before them may have been freed."""
    return View(view_of(job, token_of(job.attention, job.plan, tile, 0)).first,
                view_of(job, token_of(job.attention, job.plan, tile, tile.rows - 1)).last)


cdef inline View within_span(View view, int span) noexcept nogil:
    """The part of a view that lies in a span. If there is none, it ends before it starts."""
    return View(max(view.first, span * SPAN), min(view.last, (span + 1) * SPAN - 1))


cdef void open_tile(const AttentionPass *job, const QueryTile *tile, int kv_head,
                    Queries *queries) noexcept nogil:
    cdef const PagedAttention *attention = job.attention
    cdef int row
    queries.tile = tile
    queries.kv_head = kv_head
    queries.rows = queries_of(attention, tile.first_token, kv_head) + tile.first_row * attention.width
    queries.seen = seen_by(job, tile)
    for row in range(tile.rows):
        queries.views[row] = view_of(job, token_of(attention, job.plan, tile, row))


cdef inline float *piece_of(const AttentionPass *job, const QueryTile *tile, int kv_head,
                            int span) noexcept nogil:
    cdef size_t number = kv_head * job.plan.spans + tile.first_span + span
    return job.attention.pieces + number * softmaxes_size(job.attention)


cdef void span_task(void *context, int task, int thread) noexcept nogil:
    cdef const AttentionPass *job = <AttentionPass *>context
    cdef int kv_head = task // job.plan.spans, span = task % job.plan.spans
    cdef const QueryTile *tile = job.plan.work + job.plan.tiles - 1
    while tile.first_span > span:
        tile -= 1
    span -= tile.first_span
    cdef Queries queries
    open_tile(job, tile, kv_head, &queries)
    if queries.seen.first // SPAN <= span <= queries.seen.last // SPAN:
        attend_span(job, &queries, span, job.scratch + thread * job.scratch_stride,
                    piece_of(job, tile, kv_head, span))


cdef void tile_task(void *context, int task, int thread) noexcept nogil:
    cdef const AttentionPass *job = <AttentionPass *>context
    cdef const PagedAttention *attention = job.attention
    cdef int first = task // (BAND * attention.kv_heads) * BAND, band = min(<int>BAND, job.plan.tiles - first)
    cdef int kv_head = (task - first * attention.kv_heads) // band, size = LANES + attention.width
    cdef const QueryTile *tile = job.plan.work + first + (task - first * attention.kv_heads) % band
    cdef float *scores = job.scratch + thread * job.scratch_stride
    cdef float *merged = scores + span_scratch(attention)
    cdef float *piece = merged + softmaxes_size(attention)
    cdef float *out
    cdef int span, row
    cdef Queries queries
    open_tile(job, tile, kv_head, &queries)
    for span in range(queries.seen.first // SPAN, queries.seen.last // SPAN + 1):
        if job.plan.split:
            piece = piece_of(job, tile, kv_head, span)
        else:
            attend_span(job, &queries, span, scores, piece)
        for row in range(tile.rows):
            if span == queries.views[row].first // SPAN:
                memcpy(merged + row * size, piece + row * size, size * sizeof(float))
            elif queries.views[row].first // SPAN < span <= queries.views[row].last // SPAN:
                attention.tiles.merge_softmax(merged + row * size, piece + row * size, attention.width)
    for row in range(tile.first_row, tile.first_row + tile.rows):
        out = job.out + (tile.first_token + row // attention.group) * job.out_stride
        out += (kv_head * attention.group + row % attention.group) * attention.head_size
        attention.tiles.turn_head(merged + LANES, NULL, 0, attention.head_size, 1 / merged[1], out)
        merged += size


cdef inline void find_blocks(const AttentionPass *job, const QueryTile *tile, int kv_head, View seen,
                             int start, int count, const char **blocks) noexcept nogil:
    """One head's share of `count` blocks, from position `start`. The nearest stands in for one unseen."""
    cdef const int *block_table = job.plan.tokens[tile.first_token].block_tables[job.cache.cache_group]
    cdef int i, index
    for i in range(count):
        index = min(max(start // LANES + i, seen.first // LANES), seen.last // LANES)
        blocks[i] = keys_of(job.attention, &job.cache, kv_head, block_table[index])


cdef int find_upcoming(const AttentionPass *job, const Queries *queries, int span,
                       const char **blocks) noexcept nogil:
    """The blocks of the span that comes next in the order of tasks, to prefetch. Gives its positions."""
    cdef const QueryTile *tile = queries.tile
    cdef int kv_head = queries.kv_head
    cdef View seen = within_span(queries.seen, span + 1)
    if seen.last < seen.first:
        tile += 1
        if tile == job.plan.work + job.plan.tiles:
            tile = job.plan.work
            kv_head += 1  # past the last head lies the next layer's first
        seen = seen_by(job, tile)
        seen = within_span(seen, seen.first // SPAN)
    find_blocks(job, tile, kv_head, seen, seen.first, SPAN_BLOCKS, blocks)
    return seen.last + 1 - seen.first // LANES * LANES


cdef void attend_span(const AttentionPass *job, const Queries *queries, int span, float *scores,
                      float *piece) noexcept nogil:
    """Each row's softmax over one span. That of a row which sees none of the span means nothing."""
    if job.attention.pool.format == KV_INT8:
        attend_codes(job, queries, span, scores, piece)
    else:
        attend_floats(job, queries, span, scores, piece)


cdef void attend_codes(const AttentionPass *job, const Queries *queries, int span, float *scratch,
                       float *piece) noexcept nogil:
    cdef View seen = within_span(queries.seen, span)
    cdef int start = seen.first // RUN * RUN, runs = count_of(seen.last + 1 - start, RUN)
    cdef const char *blocks[SPAN_BLOCKS]
    cdef const char *upcoming[SPAN_BLOCKS]
    find_blocks(job, queries.tile, queries.kv_head, seen, start, runs * RUN // LANES, blocks)
    cdef int upcoming_runs = count_of(find_upcoming(job, queries, span, upcoming), RUN)
    cdef Span work = Span(queries.rows, &queries.views[0], queries.tile.rows, job.attention.width, start,
                          runs, &blocks[0], &upcoming[0], upcoming_runs, scratch, piece)
    job.attention.tiles.attend_codes(&work)


cdef void add_position_bias(const AttentionPass *job, const Queries *queries, int row, int start,
                            float *scores, int count) noexcept nogil:
    cdef const LayerCache *cache = &job.cache
    cdef int i, group = job.attention.group, heads = job.attention.kv_heads * group
    cdef int offset = start - token_of(job.attention, job.plan, queries.tile, row).position
    cdef const float *bias = cache.bias + queries.kv_head * group + (queries.tile.first_row + row) % group
    for i in range(count):
        scores[i] += bias[cache.buckets[min(max(offset + i, -cache.reach), cache.reach)] * heads]


cdef void attend_floats(const AttentionPass *job, const Queries *queries, int span, float *scores,
                        float *piece) noexcept nogil:
    cdef const PagedAttention *attention = job.attention
    cdef View seen = within_span(queries.seen, span)
    cdef int start = seen.first // LANES * LANES
    # Values are read up to the tile's last position only: what lies beyond is stale.
    cdef int positions = seen.last + 1 - start, blocks = count_of(positions, LANES)
    cdef const char *keys[SPAN_BLOCKS]
    cdef const char *values[SPAN_BLOCKS]
    cdef const char *next_keys[SPAN_BLOCKS]
    cdef int i, row, rows = queries.tile.rows, size = LANES + attention.width
    cdef bint half = attention.pool.format == KV_FP16
    find_blocks(job, queries.tile, queries.kv_head, seen, start, blocks, keys)
    for i in range(blocks):
        values[i] = keys[i] + attention.head_bytes // 2
    find_upcoming(job, queries, span, next_keys)

    cdef Product product = Product(queries.rows, attention.width, rows, &keys[0], &values[0], half, scores,
                                   SPAN)
    attention.tiles.multiply_panels(&product, blocks, attention.head_size)

    cdef float *line
    cdef float fades[SPAN]
    for row in range(rows):
        line = scores + row * SPAN
        if job.cache.score_cap:
            soft_cap(attention.tiles, job.cache.score_cap, line, blocks * LANES, fades)
        if job.cache.bias != NULL:
            add_position_bias(job, queries, row, start, line, blocks * LANES)
        for i in range(min(queries.views[row].first - start, blocks * LANES)):
            line[i] = -INFINITY
        for i in range(max(0, queries.views[row].last + 1 - start), blocks * LANES):
            line[i] = -INFINITY
        piece[row * size] = attention.tiles.maximum(line, blocks * LANES)
    # In a loop of its own, no row waits for its maximum.
    for row in range(rows):
        line = scores + row * SPAN
        piece[row * size + 1] = attention.tiles.exponentiate(line, blocks * LANES, piece[row * size], 1, line)

    product = Product(scores, SPAN, rows, &values[0], &next_keys[0], half, piece + LANES, size)
    attention.tiles.mix_values(&product, positions, attention.width)
