"""Attention as a mixer: the projections and the rotation around `paged_attention`."""

from libc.limits cimport INT_MAX
from libc.math cimport cos, log1p, sin
from libc.string cimport memcpy, memset

from cism_core.native.kernels cimport CISM_SIGMOID, UNIT, round_up
from cism_core.native.matmul cimport Feed, Inputs, Matrix, RowMaker, multiply, prefetch
from cism_core.native.paged_attention cimport (
    KV_INT8, Heads, LayerCache, PagedAttention, Tap, Token, attend, attention_scratch, prepare_attention,
    schedule_queries, store_heads,
)
from cism_core.native.team cimport parallel_for
from cism_core.native.workspace cimport (
    ATTEND, ATTEND_ONLY, OUTPUT, QKV, ROTATE, ROW_GAP, STORE, WHOLE, Frame, Norm, Pass, Workspace, apply_norm,
    end_stage, feed_rows, prefetch_following, scratch_of,
)

from cism_core.models.layers import CrossAttention, TwoWayAttention


cdef struct Rotation:  # shared by the layers that have the same rope, and see the same tokens
    int pairs
    const float *frequencies
    const int *axes  # or NULL
    float magnitude
    float *turns  # (tokens, 2, pairs): cosines, then sines


cdef struct AttentionLayer:
    Matrix qkv[4]  # then the heads' gates, if it has those
    int query_stride  # from one head's query to the next. Between them lie the channels' gates, if any.
    Norm query_norm
    Norm key_norm
    Norm value_norm
    Matrix output
    float scale
    double growth_rate  # of that scale, as `QueryGrowth` has it; or 0
    int growth_period
    const Rotation *rotation  # or NULL
    PagedAttention *paged  # shared by the layers that have the same heads, and see the same tokens
    LayerCache cache
    bint is_cross  # a step's tokens bring it no keys and values
    int number  # of its layer

    float *projected  # (tokens, queries + keys + values)
    size_t projected_stride
    Inputs attended  # (tokens, heads * head_size)
    float *ungated  # what attention writes, which without gates is `attended.floats`
    RowMaker open_gates  # or NULL


cdef struct AttentionCall:
    const AttentionLayer *layer
    const Frame *frame
    int kv_heads  # that a task rotates: all of them, unless there are few tokens
    bint has_queries
    bint has_kv


cdef void build_attention(Sublayer *sublayer, Builder builder, object kind) except *:
    cdef AttentionLayer *layer = <AttentionLayer *>builder.arena.zeros(1, sizeof(AttentionLayer))
    cdef const Workspace *workspace = builder.workspace
    cdef int queries = kind.heads * kind.head_size
    layer.is_cross, layer.number = isinstance(kind, CrossAttention), builder.layer
    own = "cross_" if layer.is_cross else ""
    layer.qkv[0] = builder.matrix(own + "query")
    layer.qkv[1] = builder.matrix(own + "key")
    layer.qkv[2] = builder.matrix(own + "value")
    layer.qkv[3] = builder.matrix("head_gates")
    layer.query_stride = kind.head_size * (2 if kind.gates == "channels" else 1)
    layer.query_norm = builder.norm("query_norm")
    layer.key_norm = builder.norm("key_norm")
    if kind.value_norm:
        layer.value_norm.weight = build_ones(builder, kind.head_size)
    layer.output = builder.matrix(own + "output")
    layer.scale = kind.scale
    if kind.query_growth is not None:
        layer.growth_rate, layer.growth_period = kind.query_growth.rate, kind.query_growth.period
    if kind.rope is not None:
        if 2 * len(kind.rope.frequencies) > kind.head_size:
            raise ValueError("the rotation is wider than a head")
        if builder.runs_alone or not builder.has_shared((kind.rope, builder.for_readouts)):
            sublayer.start_token = find_turns
        layer.rotation = build_rotation(builder, kind.rope)

    heads = ("heads", kind.heads, kind.kv_heads, kind.head_size, builder.for_readouts)
    cdef bint first_with_heads = not builder.has_shared(heads)
    layer.paged = <PagedAttention *>builder.shared(heads, sizeof(PagedAttention))
    if first_with_heads:
        prepare_attention(layer.paged, builder.arena, workspace.tiles, workspace.kv_pool, kind,
                          workspace.slice_tokens)
        builder.reserve_scratch(attention_scratch(layer.paged))
        builder.reserve_scratch((kind.heads + 2 * kind.kv_heads + 1) * (layer.paged.width + 1))
    if first_with_heads or builder.runs_alone:
        sublayer.plan = plan_attention
    layer.cache = place_cache(builder, kind)

    layer.projected_stride = UNIT * sum([layer.qkv[i].units for i in range(4)]) + ROW_GAP
    layer.projected = builder.rows("projected", layer.projected_stride)
    layer.attended = builder.inputs("attended", own + "output", round_up(queries, UNIT) + ROW_GAP)
    layer.ungated = layer.attended.floats
    if layer.qkv[3].units or layer.query_stride > kind.head_size:
        layer.ungated = builder.rows(("ungated", queries), layer.attended.stride)
        layer.open_gates = open_head_gates if layer.qkv[3].units else open_channel_gates

    sublayer.input_norm = builder.norm(own + "attention_norm")
    sublayer.output_norm = builder.norm("output_norm")
    sublayer.normed = builder.normed(own + "query")
    if layer.is_cross:
        sublayer.memory = builder.normed("cross_key")
    sublayer.first_matrices = layer.qkv
    sublayer.first_count = 1 if layer.is_cross else 4
    sublayer.own = layer
    sublayer.run = run_attention


cdef LayerCache place_cache(Builder builder, object kind) except *:
    """Takes the next place in the pool, or finds that of the layer whose keys and values this one reads."""
    owner = ("cache", builder.layer if kind.kv_source is None else kind.kv_source, kind.kv_heads,
             kind.head_size, kind.window)
    if kind.kv_source is not None and not builder.has_shared(owner):
        raise ValueError("no earlier layer has such keys and values to share")
    cdef LayerCache *cache = <LayerCache *>builder.shared(owner, sizeof(LayerCache))
    if isinstance(kind, CrossAttention):
        return LayerCache(cache.cache_group, cache.offset, 0, 0, 0, kind.length - 1, 0, NULL, NULL, 0)
    if kind.kv_source is None:
        cache_group, offset = builder.cache_places[0]
        ahead = INT_MAX if kind.sees_whole_pictures else 0
        if isinstance(kind, TwoWayAttention):  # whose keys and values the next layer overwrites
            ahead = kind.window - 1 if kind.window else INT_MAX
        else:
            del builder.cache_places[0]
        cache[0] = LayerCache(cache_group, offset, kind.window or 0, ahead, builder.memory_length, INT_MAX,
                              kind.score_cap or 0, NULL, NULL, 0)
        if kind.buckets:
            find_position_bias(cache, builder, kind.buckets)
        if (kind.score_cap or kind.buckets) and builder.workspace.kv_pool.format == KV_INT8:
            raise ValueError("attention that changes its scores needs keys that are floats")
    return cache[0]


cdef void find_position_bias(LayerCache *cache, Builder builder, tuple buckets) except *:
    """All the layers share one bias, which the first takes."""
    cdef bint is_first = not builder.has_shared("position bias")
    cdef const float **bias = <const float **>builder.shared("position bias", sizeof(float *))
    if is_first:
        bias[0] = builder.vector("position_bias")
    cdef int *listed = <int *>builder.shared(buckets, len(buckets) * sizeof(int))
    for offset, bucket in enumerate(buckets):
        listed[<int>offset] = bucket
    cache.bias, cache.reach = bias[0], len(buckets) // 2
    cache.buckets = listed + cache.reach


cdef const float *build_ones(Builder builder, int size) except NULL:
    """The weight of a norm that has none, padded with zeros as the others are."""
    cdef float *ones = <float *>builder.shared(("ones", size), round_up(size, UNIT) * sizeof(float))
    cdef int i
    for i in range(size):
        ones[i] = 1
    return ones


cdef const Rotation *build_rotation(Builder builder, object rope) except NULL:
    cdef int i, pairs = len(rope.frequencies)
    cdef Rotation *rotation = <Rotation *>builder.shared((rope, builder.for_readouts), sizeof(Rotation))
    cdef float *frequencies = <float *>builder.shared((rope, "frequencies"), pairs * sizeof(float))
    for i in range(pairs):
        frequencies[i] = rope.frequencies[i]
    cdef int *axes = <int *>builder.shared((rope, "axes"), pairs * sizeof(int)) if rope.axes else NULL
    for i in range(pairs if rope.axes else 0):
        axes[i] = rope.axes[i]
    rotation[0] = Rotation(pairs, frequencies, axes, rope.magnitude, builder.rows(rope, 2 * pairs))
    return rotation


cdef void plan_attention(const Sublayer *sublayer, const Token *tokens, int count,
                         int threads) noexcept nogil:
    schedule_queries((<AttentionLayer *>sublayer.own).paged, tokens, count, threads)


cdef void run_attention(const Sublayer *sublayer, Frame *frame) noexcept nogil:
    cdef const AttentionLayer *layer = <AttentionLayer *>sublayer.own
    cdef const Workspace *workspace = frame.workspace
    cdef Pass part = ATTEND_ONLY if layer.is_cross and frame.attention_pass == WHOLE else frame.attention_pass
    cdef AttentionCall call = AttentionCall(layer, frame, 1, part != STORE,
                                            part != ATTEND_ONLY and layer.qkv[1].units > 0)
    if frame.count >= 4 * frame.worker.team_size:
        call.kv_heads = layer.paged.kv_heads

    prefetch(frame.worker, &layer.output, 1)
    if part == STORE:
        multiply(frame.worker, layer.qkv + 1, 2, frame.normed, layer.projected + layer.qkv[0].units * UNIT,
                 layer.projected_stride)
    else:
        multiply(frame.worker, layer.qkv, 4 if part == WHOLE else 1, frame.normed, layer.projected,
                 layer.projected_stride)
    end_stage(frame, QKV)

    parallel_for(frame.worker, frame.count * layer.paged.kv_heads // call.kv_heads, rotate_and_store, &call)
    end_stage(frame, ROTATE)
    if part == STORE or not frame.needs_output:
        return

    attend(frame.worker, layer.paged, &layer.cache, workspace.scratch, workspace.scratch_stride,
           layer.ungated, layer.attended.stride)
    cdef Feed attended = feed_rows(frame, &layer.attended, frame.count, layer.open_gates, &call)
    end_stage(frame, ATTEND)

    prefetch_following(frame, sublayer)
    multiply(frame.worker, &layer.output, 1, &attended, workspace.output, workspace.stride)
    end_stage(frame, OUTPUT)


cdef void find_turns(const Sublayer *sublayer, const Frame *frame, int token) noexcept nogil:
    """Works out the cosine and sine of each of a token's angles, for all layers with this rotation."""
    cdef const Rotation *rotation = (<AttentionLayer *>sublayer.own).rotation
    cdef int i, position = frame.tokens[token].position
    cdef float *turns = rotation.turns + 2 * token * rotation.pairs
    cdef float angle  # rounded to fp32, as it is when these models are trained
    for i in range(rotation.pairs):
        if rotation.axes != NULL:
            position = frame.tokens[token].coordinates[rotation.axes[i]]
        angle = position * rotation.frequencies[i]
        turns[i] = cos(angle) * rotation.magnitude
        turns[rotation.pairs + i] = sin(angle) * rotation.magnitude


cdef void rotate_and_store(void *context, int task, int thread) noexcept nogil:
    """For one token and some KV heads: rotates and stores the queries, and any keys and values of its own."""
    cdef const AttentionCall *call = <AttentionCall *>context
    cdef const AttentionLayer *layer = call.layer
    cdef const Workspace *workspace = call.frame.workspace
    cdef int head, size = layer.paged.head_size, width = layer.paged.width, group = layer.paged.group
    cdef int token = task % call.frame.count, first = task // call.frame.count
    cdef const float *queries = layer.projected + token * layer.projected_stride
    cdef const float *keys = queries + layer.qkv[0].units * UNIT
    cdef const float *values = keys + layer.qkv[1].units * UNIT
    cdef float *spare = scratch_of(workspace, thread)
    cdef float *out = spare + width
    cdef Heads heads = Heads(call.frame.tokens + token, token, first, call.kv_heads, call.has_queries,
                             call.has_kv, out)
    cdef int stored = heads.count if heads.has_kv else 0
    cdef float scale = layer.scale
    if layer.growth_rate:
        scale *= 1 + layer.growth_rate * log1p(heads.token.position // layer.growth_period)
    if layer.is_cross and heads.token.tap != NULL:
        copy_tapped(layer, &heads, keys if heads.has_kv else queries)
    for head in range(first * group, (first + heads.count) * group if heads.has_queries else 0):
        rotate_head(workspace, layer, &layer.query_norm, token, queries + head * layer.query_stride, scale,
                    spare, out)
        out += width
    for head in range(first, first + stored):
        rotate_head(workspace, layer, &layer.key_norm, token, keys + head * size, 1, spare, out)
        out += width
    for head in range(first, first + stored):
        workspace.tiles.turn_head(values + head * size, NULL, 0, size, 1, out)
        pad_head(layer.paged, out)
        apply_norm(workspace, &layer.value_norm, out, size, out)
        out += width
    store_heads(layer.paged, &layer.cache, &heads, out)


cdef void copy_tapped(const AttentionLayer *layer, const Heads *heads, const float *row) noexcept nogil:
    """Copies those of these heads that the token's tap asks for, from its row of queries or of keys."""
    cdef const Tap *tap = heads.token.tap
    cdef int i, head, size = layer.paged.head_size
    for i in range(tap.count):
        head = tap.heads[2 * i + 1]
        if tap.heads[2 * i] == layer.number and heads.first <= head < heads.first + heads.count:
            memcpy(tap.out + (<size_t>heads.token.position * tap.count + i) * size, row + head * size,
                   size * sizeof(float))


cdef inline void pad_head(const PagedAttention *paged, float *head) noexcept nogil:
    if paged.head_size < paged.width:
        memset(head + paged.head_size, 0, (paged.width - paged.head_size) * sizeof(float))


cdef void rotate_head(const Workspace *workspace, const AttentionLayer *layer, const Norm *norm, int token,
                      const float *head, float scale, float *spare, float *out) noexcept nogil:
    """Copies a query or a key to `out`: normed and rotated if the layer does either, scaled, and padded."""
    cdef int pairs = layer.rotation.pairs if layer.rotation != NULL else 0
    cdef const float *turns = layer.rotation.turns + 2 * token * pairs if pairs else NULL
    if norm.weight != NULL:
        apply_norm(workspace, norm, head, layer.paged.head_size, spare)
        head = spare
    workspace.tiles.turn_head(head, turns, pairs, layer.paged.head_size, scale, out)
    pad_head(layer.paged, out)


cdef void open_head_gates(void *context, int token, int thread, float *row, bint _shared) noexcept nogil:
    """Scales what each head attended to by the sigmoid of its gate."""
    cdef const AttentionLayer *layer = (<AttentionCall *>context).layer
    cdef const Workspace *workspace = (<AttentionCall *>context).frame.workspace
    cdef int head, size = layer.paged.head_size, heads = layer.paged.kv_heads * layer.paged.group
    cdef int column = (layer.qkv[0].units + layer.qkv[1].units + layer.qkv[2].units) * UNIT
    cdef const float *ungated = layer.ungated + token * layer.attended.stride
    cdef float *gates = scratch_of(workspace, thread)
    memcpy(gates, layer.projected + token * layer.projected_stride + column, heads * sizeof(float))
    workspace.tiles.activate(CISM_SIGMOID, gates, NULL, heads)
    for head in range(heads):
        workspace.tiles.turn_head(ungated + head * size, NULL, 0, size, gates[head], row + head * size)


cdef void open_channel_gates(void *context, int token, int _thread, float *row, bint _shared) noexcept nogil:
    """Scales each channel of what a token attended to by the sigmoid of its gate."""
    cdef const AttentionLayer *layer = (<AttentionCall *>context).layer
    cdef int head, size = layer.paged.head_size, heads = layer.paged.kv_heads * layer.paged.group
    cdef const float *gates = layer.projected + token * layer.projected_stride + size
    for head in range(heads):
        memcpy(row + head * size, gates + head * layer.query_stride, size * sizeof(float))
    layer.paged.tiles.activate(CISM_SIGMOID, row, layer.ungated + token * layer.attended.stride, heads * size)
