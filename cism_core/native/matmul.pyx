"""Packed matrices times a batch of tokens."""

from libc.stdint cimport int32_t, uint8_t
from libc.string cimport memcpy, memset

from cism_core.native.kernels cimport (
    CISM_FP4, CISM_FP32, CISM_INT4, CISM_INT5, CISM_INT6, CISM_INT8, GROUP, LANES, MOST_APART, PLANES, UNIT,
    Batch, Product, Transformed, count_of, round_up,
)
from cism_core.native.team cimport Streams, parallel_for, run_length

cdef enum:
    AHEAD = 384  # floats that prefetching runs before the reads, in each panel
    WHILE_WAITING = 16384  # the most bytes that a waiting thread fetches of each plane
    BLOCK_BYTES = 1 << 20  # of a block of tokens, which must stay in the second level of cache
    PASS_TOKENS = 32  # the most that any tile takes at once

cdef dict FORMATS = {
    "fp32": CISM_FP32, "rotated-int8": CISM_INT8, "rotated-int6": CISM_INT6, "rotated-int5": CISM_INT5,
    "rotated-int4": CISM_INT4, "rotated-fp4": CISM_FP4,
}


cdef struct Multiplication:
    const Matrix *matrices
    Feed *feed
    int units
    int block_tokens
    float *out
    size_t out_stride
    int activation


def packed_bytes(str format, int rows, int columns, int apart=0):
    cdef Unit unit = Unit(FORMATS[format], count_of(columns, GROUP), apart, NULL, NULL, 0)
    cdef size_t units = count_of(rows, UNIT)
    return units * data_bytes(&unit), units * unit.groups * run_bytes(unit.format)


cdef Matrix borrow_matrix(Arena arena, object packed, int rows, int columns) except *:
    """Checks that packed weights have the size of the matrix, and points at them."""
    cdef Transform transform = Transform(0, 0, NULL, NULL, NULL)
    if FORMATS[packed.format] != CISM_FP32:
        transform = borrow_transform(arena, packed.transform, columns)
    size, plane_bytes = packed_bytes(packed.format, rows, columns, transform.apart)
    if packed.planes.shape != (PLANES, plane_bytes):
        raise ValueError(f"the planes are not those of a {rows} by {columns} matrix")
    cdef Unit unit = Unit(FORMATS[packed.format], count_of(columns, GROUP), transform.apart,
                          <uint8_t *>arena.borrow(packed.data, "B", size, True),
                          <uint8_t *>arena.borrow(packed.planes[0], "B", plane_bytes, True),
                          packed.planes.strides[0])
    return Matrix(unit, count_of(rows, UNIT), NULL, transform, NULL)


cdef Transform borrow_transform(Arena arena, object transform, int columns) except *:
    cdef int groups = count_of(columns, GROUP), apart = len(transform.channels)
    if apart > MOST_APART or not all([0 <= channel < columns for channel in transform.channels]):
        raise ValueError(f"at most {MOST_APART} of a matrix's {columns} columns can be set apart")
    cdef Transform borrowed = Transform(groups, apart, NULL, NULL, NULL)
    borrowed.means = <float *>arena.borrow(transform.means, "f", groups * GROUP)
    borrowed.factors = <float *>arena.borrow(transform.factors, "f", groups * GROUP)
    if apart:
        borrowed.channels = <int32_t *>arena.borrow(transform.channels, "i", apart)
    return borrowed


cdef inline Transformed *transformed_of(const Inputs *inputs, int token) noexcept nogil:
    return <Transformed *>(inputs.transformed + token * inputs.token_stride)


cdef inline void clamp(float *x, int count, const float *limits) noexcept nogil:
    cdef float least = limits[0], most = limits[1]
    cdef int i
    for i in range(count):
        x[i] = least if x[i] < least else most if x[i] > most else x[i]


cdef void finish_input(const Multiplier *multiplier, int thread, const Inputs *inputs,
                       int token) noexcept nogil:
    """Makes a token's row of floats ready to be multiplied."""
    cdef const Tiles *tiles = multiplier.tiles
    cdef float *row = inputs.floats + token * inputs.stride
    cdef float *scratch = multiplier.scratch + thread * multiplier.scratch_stride
    if inputs.limits != NULL:
        clamp(row, inputs.groups * GROUP, inputs.limits)
    if inputs.transformed == NULL:
        return
    cdef Transformed *out = transformed_of(inputs, token)
    tiles.transform_token(&inputs.transform, row, scratch if inputs.quantised else <float *>out.codes, out)
    if inputs.quantised:
        tiles.quantise_token(scratch, inputs.groups, out)


cdef void copy_input(const Inputs *source, int token, const Inputs *target, int row) noexcept nogil:
    """Copies what a product reads of a finished token to a row of inputs that the same matrices read."""
    if not source.quantised:
        memcpy(target.floats + row * target.stride, source.floats + token * source.stride,
               source.groups * GROUP * sizeof(float))
    if source.transformed != NULL:
        memcpy(transformed_of(target, row), transformed_of(source, token), source.token_stride)


cdef void make_row(const Feed *feed, const Inputs *inputs, int token, int thread) noexcept nogil:
    cdef float *row = inputs.floats + token * inputs.stride
    if feed.make != NULL:
        memset(row + (inputs.groups - 1) * GROUP, 0, GROUP * sizeof(float))  # the padding
        feed.make(feed.context, token, thread, row, inputs == feed.inputs)
    finish_input(feed.multiplier, thread, inputs, token)


cdef void fill_row(void *feed, int token, int thread) noexcept nogil:
    """Makes a token in the inputs that all threads share."""
    make_row(<Feed *>feed, (<Feed *>feed).inputs, token, thread)
    (<Feed *>feed).pending = False


cdef const Inputs *open_feed(Feed *feed, int task, int thread) noexcept nogil:
    """The inputs that a task reads. Each thread makes a pending token when it first needs it.

    Task 0 makes it in the shared inputs, for later stages. No other thread reads those in this stage.
    """
    cdef const Inputs *buffers = feed.multiplier.own + thread
    if feed.pending and task == 0:
        fill_row(feed, 0, thread)
    if not feed.pending:
        return feed.inputs
    if feed.own.floats == NULL:
        feed.own = feed.inputs[0]
        if feed.make != NULL:
            feed.own.floats = buffers.floats
        if feed.own.transformed != NULL:
            feed.own.transformed = buffers.transformed
        make_row(feed, &feed.own, 0, thread)
    return &feed.own


cdef void multiply(Worker *worker, const Matrix *matrices, int count, Feed *feed, float *out,
                   size_t out_stride) noexcept nogil:
    """One stage for `count` matrices that share their inputs. Their outputs lie side by side."""
    cdef Multiplication job = Multiplication(matrices, feed, units_of(matrices, count),
                                             block_tokens(feed.inputs, feed.tokens), out, out_stride, 0)
    parallel_for(worker, count_of(feed.tokens, job.block_tokens) * job.units, multiply_task, &job)
    feed.pending = False


cdef void multiply_activated(Worker *worker, const Matrix *gate_up, int activation, Feed *feed, float *out,
                             size_t out_stride) noexcept nogil:
    """One stage for activation(first matrix), times the second if that has any units."""
    cdef Multiplication job = Multiplication(gate_up, feed, gate_up.units,
                                             block_tokens(feed.inputs, feed.tokens), out, out_stride,
                                             activation)
    parallel_for(worker, count_of(feed.tokens, job.block_tokens) * job.units, activated_task, &job)
    feed.pending = False


cdef inline int block_tokens(const Inputs *inputs, int tokens) noexcept nogil:
    """Cuts the tokens into even blocks. A task is one unit times one block.

    A block's tasks are neighbours, so a thread mostly has the same tokens as in the stages before and after.
    """
    cdef int most = BLOCK_BYTES // (inputs.groups * GROUP * (1 if inputs.quantised else sizeof(float)))
    most = min(max(most // PASS_TOKENS, 1) * PASS_TOKENS, <int>BLOCK_TOKENS)
    return round_up(count_of(tokens, count_of(tokens, most)), PASS_TOKENS) if tokens else most


cdef void prefetch(Worker *worker, const Matrix *matrices, int count) noexcept nogil:
    """Names a later `multiply`, so that the thread fetches its first weights whenever it has to wait."""
    cdef int units = units_of(matrices, count), length = run_length(worker, units)
    cdef int index = min(worker.index * length, units - 1)
    cdef const Matrix *matrix = locate(matrices, &index)
    cdef Unit unit = unit_of(matrix, index)
    cdef size_t size = min(<size_t>WHILE_WAITING, length * unit.groups * run_bytes(unit.format))
    worker.upcoming = Streams(<const char *>unit.codes, unit.plane_stride, PLANES, size // 64)


cdef inline int units_of(const Matrix *matrices, int count) noexcept nogil:
    cdef int i, units = 0
    for i in range(count):
        units += matrices[i].units
    return units


cdef inline const Matrix *locate(const Matrix *matrix, int *unit) noexcept nogil:
    """Turns a number among several matrices' units into a matrix, and a number among its own."""
    while unit[0] >= matrix.units:
        unit[0] -= matrix.units
        matrix += 1
    return matrix


cdef void multiply_task(void *context, int task, int thread) noexcept nogil:
    cdef const Multiplication *job = <Multiplication *>context
    cdef int unit = task % job.units, first = task // job.units * job.block_tokens
    cdef float *out = job.out + first * job.out_stride + unit * UNIT
    cdef const Matrix *matrix = locate(job.matrices, &unit)
    multiply_unit(job.feed.multiplier, thread, matrix, unit, open_feed(job.feed, task, thread), first,
                  min(job.block_tokens, job.feed.tokens - first), out, job.out_stride)


cdef void activated_task(void *context, int task, int thread) noexcept nogil:
    cdef const Multiplication *job = <Multiplication *>context
    cdef int unit = task % job.units, first = task // job.units * job.block_tokens
    cdef int tokens = min(job.block_tokens, job.feed.tokens - first)
    cdef const Multiplier *multiplier = job.feed.multiplier
    cdef const Inputs *inputs = open_feed(job.feed, task, thread)
    cdef float *gate = multiplier.scratch + (thread + 1) * multiplier.scratch_stride - PRODUCTS_FLOATS
    cdef float *up = gate + tokens * UNIT if job.matrices[1].units else NULL
    multiply_unit(multiplier, thread, job.matrices, unit, inputs, first, tokens, gate, UNIT)
    if up != NULL:
        multiply_unit(multiplier, thread, job.matrices + 1, unit, inputs, first, tokens, up, UNIT)
    multiplier.tiles.activate_unit(job.activation, gate, up, tokens,
                                   job.out + first * job.out_stride + unit * UNIT, job.out_stride)


cdef void multiply_unit(const Multiplier *multiplier, int thread, const Matrix *matrix, int index,
                        const Inputs *inputs, int first, int tokens, float *out,
                        size_t out_stride) noexcept nogil:
    """32 outputs for `tokens` tokens from `first`."""
    cdef int token
    multiply_unclamped(multiplier, thread, matrix, index, inputs, first, tokens, out, out_stride)
    for token in range(tokens if matrix.limits != NULL else 0):
        clamp(out + token * out_stride, UNIT, matrix.limits + 2)


cdef inline void multiply_unclamped(const Multiplier *multiplier, int thread, const Matrix *matrix, int index,
                                    const Inputs *inputs, int first, int tokens, float *out,
                                    size_t out_stride) noexcept nogil:
    cdef const Tiles *tiles = multiplier.tiles
    cdef Unit unit = unit_of(matrix, index)
    cdef float *scratch = multiplier.scratch + thread * multiplier.scratch_stride
    cdef const float *bias = matrix.bias + index * UNIT if matrix.bias != NULL else NULL
    cdef int token
    if unit.format == CISM_FP32:
        multiply_panels(tiles, <float *>unit.scales, unit.groups * GROUP,
                        inputs.floats + first * inputs.stride, inputs.stride, tokens, out, out_stride)
        for token in range(tokens if bias != NULL else 0):
            tiles.add_scaled(out + token * out_stride, bias, 1, UNIT)
        return
    cdef Batch batch = Batch(<char *>transformed_of(inputs, first), inputs.token_stride, tokens, bias, out,
                             out_stride, scratch)
    if inputs.quantised:
        tiles.multiply_int8(&unit, &batch)
        return
    tiles.unpack(&unit, scratch)
    multiply_panels(tiles, scratch, unit.groups * GROUP, <float *>transformed_of(inputs, first).codes,
                    inputs.token_stride // sizeof(float), tokens, out, out_stride)
    tiles.finish_dots(&unit, &batch)


cdef void multiply_panels(const Tiles *tiles, const float *panels, int depth, const float *inputs,
                          size_t stride, int tokens, float *out, size_t out_stride) noexcept nogil:
    """A unit of floats times tokens of floats."""
    cdef const char *blocks[2]
    cdef const char *upcoming[2]
    cdef int i
    for i in range(2):
        blocks[i] = <const char *>(panels + i * depth * LANES)
        upcoming[i] = blocks[i] + 4 * AHEAD
    cdef Product product = Product(inputs, stride, tokens, &blocks[0], &upcoming[0], False, out, out_stride)
    tiles.multiply_panels(&product, 2, depth)


cdef void read_row(const Tiles *tiles, const Matrix *matrix, int row, float *out) noexcept nogil:
    """One row of a matrix, with its padding."""
    cdef Unit unit = unit_of(matrix, row // UNIT)
    cdef int k, depth = unit.groups * GROUP
    row %= UNIT
    if unit.format != CISM_FP32:
        tiles.unpack_row(&matrix.transform, &unit, row, out)
        return
    for k in range(depth):
        out[k] = (<float *>unit.scales)[(row // LANES * depth + k) * LANES + row % LANES]
