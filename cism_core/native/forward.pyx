"""The one forward pass, from token ids to chosen tokens, for one slice of a step."""

from libc.math cimport cos, sin
from libc.string cimport memcpy
from openmp cimport omp_get_wtime

from cism_core.native.attention cimport Token, attend, query_of, remember
from cism_core.native.kernels cimport GROUP, UNIT, count_of
from cism_core.native.matmul cimport Inputs, Matrix, expect, finish_input, multiply, multiply_unit, read_row
from cism_core.native.network cimport (
    ACTIVATE, ATTEND, ATTENTION_INPUT, DOWN, DOWN_INPUT, GATE_UP, HEAD, LOGIT_ROWS, MLP_INPUT, NORM, OUTPUT,
    OUTPUT_INPUT, QKV, ROTATE, SAMPLE, SITES, Layer, Network, Norm, Rope, Site, Slice, Stage,
)
from cism_core.native.sampler cimport Candidate, Choice, choose, keep_best
from cism_core.native.team cimport share

cdef enum:
    RESCORED_UNITS = 32  # of a screened head: the units with the best logits are scored again at 8 bits


cdef struct Place:  # where one thread is in the pass
    const Slice *piece
    const Network *network
    int layer
    const Norm *branch_norm  # for the branch that joins the stream next
    const Norm *norm  # and for the stream, after that
    Choice *choices
    double clock


cdef struct Observation:
    const Inputs *inputs
    int tokens
    double *squares


cdef void forward(void *piece, Worker *worker) noexcept nogil:
    cdef const Slice *work = <Slice *>piece
    cdef const Network *net = work.network
    cdef Place place = Place(work, net, 0, NULL, NULL, NULL, omp_get_wtime())
    cdef const Layer *layer
    cdef int index, rows, tokens = work.count
    cdef size_t hidden_stride = net.normed.stride

    share(worker, tokens, embed, &place)
    for index in range(net.layer_count):
        layer = &net.layers[index]
        place.layer = index

        place.norm = &layer.attention_norm
        share(worker, tokens, join_and_norm, &place)
        observe(worker, &place, ATTENTION_INPUT, &net.normed, tokens)
        lap(worker, &place, NORM)
        expect(worker, &layer.output, 1)
        multiply(worker, &net.multiplier, layer.qkv, 3, &net.normed, tokens, net.qkv, net.qkv_stride)
        lap(worker, &place, QKV)
        share(worker, tokens * net.attention.kv_heads, place_heads, &place)
        lap(worker, &place, ROTATE)
        attend(worker, &net.attention, &work.schedule, index, layer.window, net.attention_scratch,
               net.attended.floats, net.attended.stride)
        share(worker, tokens, finish_attended, &place)
        observe(worker, &place, OUTPUT_INPUT, &net.attended, tokens)
        lap(worker, &place, ATTEND)
        expect(worker, layer.gate_up, 2)
        multiply(worker, &net.multiplier, &layer.output, 1, &net.attended, tokens, net.branch, hidden_stride)
        place.branch_norm = &layer.output_norm
        lap(worker, &place, OUTPUT)

        place.norm = &layer.mlp_norm
        share(worker, tokens, join_and_norm, &place)
        observe(worker, &place, MLP_INPUT, &net.normed, tokens)
        lap(worker, &place, NORM)
        expect(worker, &layer.down, 1)
        multiply(worker, &net.multiplier, layer.gate_up, 2, &net.normed, tokens, net.activated.floats,
                 net.activated.stride)
        lap(worker, &place, GATE_UP)
        share(worker, tokens, activate, &place)
        observe(worker, &place, DOWN_INPUT, &net.activated, tokens)
        lap(worker, &place, ACTIVATE)
        if index + 1 < net.layer_count:
            expect(worker, layer[1].qkv, 3)
        multiply(worker, &net.multiplier, &layer.down, 1, &net.activated, tokens, net.branch, hidden_stride)
        place.branch_norm = &layer.down_norm
        lap(worker, &place, DOWN)

    place.layer = net.layer_count
    share(worker, tokens, join, &place)
    for index in range(count_of(work.choice_count, LOGIT_ROWS)):
        rows = min(LOGIT_ROWS, work.choice_count - index * LOGIT_ROWS)
        place.choices = work.choices + index * LOGIT_ROWS
        share(worker, rows, norm_for_head, &place)
        observe(worker, &place, ATTENTION_INPUT, &net.normed, rows)
        multiply(worker, &net.multiplier, &net.screen if net.screen.units else &net.head, 1, &net.normed,
                 rows, net.logits, logits_stride(net))
        lap(worker, &place, HEAD)
        share(worker, rows, pick, &place)
        lap(worker, &place, SAMPLE)


cdef inline size_t logits_stride(const Network *net) noexcept nogil:
    return net.vocabulary.padded + 16


cdef inline void lap(const Worker *worker, Place *place, Stage stage) noexcept nogil:
    cdef double now
    if place.network.seconds != NULL and worker.index == 0:
        now = omp_get_wtime()
        place.network.seconds[<int>stage] += now - place.clock
        place.clock = now


cdef inline void add_scaled(float *total, const float *x, float scale, int count) noexcept nogil:
    cdef int i
    for i in range(count):
        total[i] += x[i] * scale


cdef inline void rescale(float *x, float scale, int count) noexcept nogil:
    cdef int i
    for i in range(count):
        x[i] *= scale


cdef void apply_norm(const Network *net, const Norm *norm, const float *x, int count,
                     float *out) noexcept nogil:
    if norm.weight != NULL:
        net.tiles.normalise(x, count, net.centre, net.norm_eps, norm.weight, out)
    if norm.bias != NULL:
        add_scaled(out, norm.bias, 1, count)


cdef void embed(void *context, int index, int _thread) noexcept nogil:
    """Starts a token's stream, and works out its angles for every kind of rotation."""
    cdef const Network *net = (<Place *>context).network
    cdef const Token *token = (<Place *>context).piece.tokens + index
    cdef float *stream = net.stream + index * net.normed.stride
    cdef float *branch = net.branch + index * net.normed.stride
    read_row(&net.embedding, token.id, stream)
    rescale(stream, net.embedding_scale, net.hidden_size)
    if net.position_embedding.units:
        read_row(&net.position_embedding, token.position, branch)
        add_scaled(stream, branch, 1, net.hidden_size)

    cdef const Rope *rope
    cdef float angle  # rounded to fp32, as it is when these models are trained
    cdef int i, kind
    for kind in range(net.rope_count):
        rope = net.ropes + kind
        for i in range(rope.pairs):
            angle = token.position * rope.frequencies[i]
            rope.turns[2 * index * rope.pairs + i] = cos(angle) * rope.magnitude
            rope.turns[(2 * index + 1) * rope.pairs + i] = sin(angle) * rope.magnitude


cdef void join(void *context, int token, int _thread) noexcept nogil:
    """Adds the last branch, if there was one, to the stream."""
    cdef const Place *place = <Place *>context
    cdef const Network *net = place.network
    cdef float *branch = net.branch + token * net.normed.stride
    if place.branch_norm != NULL:
        apply_norm(net, place.branch_norm, branch, net.hidden_size, branch)
        add_scaled(net.stream + token * net.normed.stride, branch, net.residual_scale, net.hidden_size)


cdef void join_and_norm(void *context, int token, int thread) noexcept nogil:
    cdef const Network *net = (<Place *>context).network
    cdef size_t row = token * net.normed.stride
    join(context, token, thread)
    apply_norm(net, (<Place *>context).norm, net.stream + row, net.hidden_size, net.normed.floats + row)
    finish_input(net.tiles, &net.normed, token)


cdef void place_head(const Network *net, const Layer *layer, const Norm *norm, int token, const float *head,
                     float *out) noexcept nogil:
    cdef const Rope *rope = layer.rope
    cdef const float *turns
    cdef float first, second
    cdef int i
    memcpy(out, head, net.attention.head_size * sizeof(float))
    apply_norm(net, norm, out, net.attention.head_size, out)
    if rope != NULL:
        turns = rope.turns + 2 * token * rope.pairs
        for i in range(rope.pairs):
            first, second = out[i], out[rope.pairs + i]
            out[i] = first * turns[i] - second * turns[rope.pairs + i]
            out[rope.pairs + i] = second * turns[i] + first * turns[rope.pairs + i]


cdef void place_heads(void *context, int task, int thread) noexcept nogil:
    """For one token and KV head: rotates the queries and the key, and stores the key and value."""
    cdef const Place *place = <Place *>context
    cdef const Network *net = place.network
    cdef const Layer *layer = net.layers + place.layer
    cdef int head, size = net.attention.head_size, group = net.attention.group
    cdef int kv_head = task // place.piece.count, token = task % place.piece.count
    cdef const float *queries = net.qkv + token * net.qkv_stride
    cdef const float *keys = queries + layer.qkv[0].units * UNIT
    cdef const float *values = keys + layer.qkv[1].units * UNIT
    cdef float *key = net.heads_scratch + thread * 2 * net.attention.width
    cdef float *value = key + net.attention.width
    cdef float *query
    for head in range(kv_head * group, (kv_head + 1) * group):
        query = query_of(&net.attention, token, head)
        place_head(net, layer, &layer.query_norm, token, queries + head * size, query)
        rescale(query, net.attention_scale, size)
    place_head(net, layer, &layer.key_norm, token, keys + kv_head * size, key)
    memcpy(value, values + kv_head * size, size * sizeof(float))
    remember(&net.attention, place.layer, kv_head, place.piece.tokens + token, key, value)


cdef void finish_attended(void *context, int token, int _thread) noexcept nogil:
    cdef const Network *net = (<Place *>context).network
    finish_input(net.tiles, &net.attended, token)


cdef void activate(void *context, int token, int _thread) noexcept nogil:
    cdef const Network *net = (<Place *>context).network
    cdef const Matrix *gate_up = net.layers[(<Place *>context).layer].gate_up
    cdef int width = gate_up[0].units * UNIT
    cdef float *row = net.activated.floats + token * net.activated.stride
    net.tiles.activate(net.activation, row, row + width if gate_up[1].units else NULL, width)
    finish_input(net.tiles, &net.activated, token)


cdef void norm_for_head(void *context, int row, int _thread) noexcept nogil:
    cdef const Place *place = <Place *>context
    cdef const Network *net = place.network
    cdef int token = place.choices[row].token_index - place.piece.first_index
    cdef float *out = net.normed.floats + row * net.normed.stride
    apply_norm(net, &net.final_norm, net.stream + token * net.normed.stride, net.hidden_size, out)
    rescale(out, net.logit_scale, net.hidden_size)
    finish_input(net.tiles, &net.normed, row)


cdef void pick(void *context, int row, int thread) noexcept nogil:
    cdef const Network *net = (<Place *>context).network
    cdef float *logits = net.logits + row * logits_stride(net)
    if net.screen.units:
        rescore(net, row, thread, logits)
    choose(&net.vocabulary, thread, logits, (<Place *>context).choices + row)


cdef void rescore(const Network *net, int row, int thread, float *logits) noexcept nogil:
    """Which units are scored again depends on this row's hidden state alone."""
    cdef Candidate *units = net.vocabulary.candidates + <size_t>thread * net.vocabulary.padded
    cdef int i, count = net.head.units
    for i in range(count):
        units[i] = Candidate(net.tiles.maximum(logits + i * UNIT, UNIT), 1, i)
    count = keep_best(units, count, RESCORED_UNITS)
    for i in range(count):
        multiply_unit(&net.multiplier, thread, &net.head, units[i].id, &net.normed, row, 1,
                      logits + units[i].id * UNIT, 0)


cdef void observe(Worker *worker, const Place *place, Site site, const Inputs *inputs,
                  int tokens) noexcept nogil:
    """While calibrating, adds up the square of each input channel, token by token."""
    cdef const Network *net = place.network
    cdef Observation job
    if net.squares != NULL:
        job = Observation(inputs, tokens, net.squares + (place.layer * SITES + site) * net.widest)
        share(worker, inputs.groups, observe_group, &job)


cdef void observe_group(void *context, int group, int _thread) noexcept nogil:
    cdef const Observation *job = <Observation *>context
    cdef int token, i
    cdef double x
    for token in range(job.tokens):
        for i in range(group * GROUP, (group + 1) * GROUP):
            x = job.inputs.floats[token * job.inputs.stride + i]
            job.squares[i] += x * x
