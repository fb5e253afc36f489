"""Packed matrices times a batch of tokens."""

from libc.stdint cimport uint8_t
from libc.string cimport memcpy

from cism_core.native.kernels cimport (
    CISM_FP4, CISM_FP32, CISM_INT4, CISM_INT8, GROUP, LANES, PLANES, TOKEN_TILE, UNIT, Product, code_offset,
    count_of, round_up,
)
from cism_core.native.team cimport Streams, parallel_for, run_length

cdef enum:
    AHEAD = 384  # floats that prefetching runs before the reads, in each panel
    WHILE_WAITING = 16384  # the most bytes that a waiting thread fetches of each plane
    BLOCK_TOKENS = 32  # whose split codes stay in the second-level cache while the units pass

cdef dict FORMATS = {
    "fp32": CISM_FP32, "int8": CISM_INT8, "bounded-int8": CISM_INT8, "int4": CISM_INT4, "fp4": CISM_FP4,
}


cdef struct Multiplication:
    const Multiplier *multiplier
    const Matrix *matrices
    const Inputs *inputs
    int units
    int tokens
    int block_tokens
    float *out
    size_t out_stride


def packed_bytes(str format, int rows, int columns):
    cdef size_t units = count_of(rows, UNIT), groups = count_of(columns, GROUP)
    return units * scales_offset(FORMATS[format], groups), units * groups * run_bytes(FORMATS[format])


cdef Matrix borrow_matrix(Arena arena, object packed, int rows, int columns) except *:
    """Checks that packed weights have the size of the matrix, and points at them."""
    data_bytes, plane_bytes = packed_bytes(packed.format, rows, columns)
    if packed.planes.shape != (PLANES, plane_bytes):
        raise ValueError(f"the planes are not those of a {rows} by {columns} matrix")
    cdef Unit unit = Unit(FORMATS[packed.format], count_of(columns, GROUP),
                          <uint8_t *>arena.borrow(packed.data, "B", data_bytes, True),
                          <uint8_t *>arena.borrow(packed.planes[0], "B", plane_bytes, True),
                          packed.planes.strides[0])
    return Matrix(unit, count_of(rows, UNIT), NULL)


cdef inline Codes codes_of(const Inputs *inputs, int token) noexcept nogil:
    cdef Codes codes = inputs.codes
    cdef int index = token // TOKEN_TILE * TOKEN_TILE * inputs.groups + token % TOKEN_TILE
    codes.groups += index
    if codes.splits != NULL:
        codes.splits += index
    return codes


cdef void finish_input(const Tiles *tiles, const Inputs *inputs, int token) noexcept nogil:
    """Makes a token's row of floats ready to be multiplied."""
    if inputs.codes.groups == NULL:
        return
    cdef Codes codes = codes_of(inputs, token)
    cdef const float *row = inputs.floats + token * inputs.stride
    if inputs.bounded:
        tiles.quantise_bounded(row, inputs.groups, codes.groups)
    else:
        tiles.quantise(row, inputs.groups, codes.groups)
    if codes.splits != NULL:
        tiles.split_signs(codes.groups, inputs.groups, codes.splits)


cdef void copy_input(const Inputs *source, int token, const Inputs *target, int row) noexcept nogil:
    """Copies what a product reads of a finished token to a row of inputs that are as wide."""
    if source.codes.groups == NULL:
        memcpy(target.floats + row * target.stride, source.floats + token * source.stride,
               source.groups * GROUP * sizeof(float))
        return
    cdef Codes original = codes_of(source, token), copy = codes_of(target, row)
    cdef int group
    for group in range(source.groups):
        copy.groups[group * TOKEN_TILE] = original.groups[group * TOKEN_TILE]
        if original.splits != NULL:
            copy.splits[group * TOKEN_TILE] = original.splits[group * TOKEN_TILE]


cdef void multiply(Worker *worker, const Multiplier *multiplier, const Matrix *matrices, int count,
                   const Inputs *inputs, int tokens, float *out, size_t out_stride) noexcept nogil:
    """One stage for `count` matrices that share their inputs. Their outputs lie side by side."""
    cdef int units = units_of(matrices, count), block = block_length(matrices, inputs, tokens)
    cdef Multiplication job = Multiplication(multiplier, matrices, inputs, units, tokens, block, out,
                                             out_stride)
    parallel_for(worker, count_of(tokens, block) * units, multiply_task, &job)


cdef int block_length(const Matrix *matrix, const Inputs *inputs, int tokens) noexcept nogil:
    """The tokens in one task. The other tiles would lose more by reading the weights once for each block."""
    if matrix.first.format != CISM_INT8 or inputs.codes.splits == NULL:
        return tokens
    return round_up(count_of(tokens, max(1, tokens // BLOCK_TOKENS)), TOKEN_TILE)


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
    multiply_unit(job.multiplier, thread, matrix, unit, job.inputs, first,
                  min(job.block_tokens, job.tokens - first), out, job.out_stride)


cdef void multiply_unit(const Multiplier *multiplier, int thread, const Matrix *matrix, int index,
                        const Inputs *inputs, int first, int tokens, float *out,
                        size_t out_stride) noexcept nogil:
    """32 outputs for `tokens` tokens from `first`, which starts a tile unless the token is alone."""
    cdef Unit unit = unit_of(matrix, index)
    cdef int token, i
    if inputs.bounded and multiplier.tiles.multiply_bounded != NULL:
        multiplier.tiles.multiply_bounded(&unit, codes_of(inputs, first).groups, tokens, out, out_stride)
    elif inputs.codes.groups != NULL:
        multiplier.tiles.multiply_codes(&unit, codes_of(inputs, first), tokens, out, out_stride)
    else:
        multiply_floats(multiplier, thread, &unit, inputs, first, tokens, out, out_stride)
    if matrix.bias != NULL:
        for token in range(tokens):
            for i in range(UNIT):
                out[token * out_stride + i] += matrix.bias[index * UNIT + i]


cdef inline void multiply_floats(const Multiplier *multiplier, int thread, const Unit *unit,
                                 const Inputs *inputs, int first, int tokens, float *out,
                                 size_t out_stride) noexcept nogil:
    cdef int depth = unit.groups * GROUP
    cdef float *panels = <float *>unit.scales
    if unit.format != CISM_FP32:
        panels = multiplier.unpacked + thread * multiplier.unpacked_stride
        multiplier.tiles.unpack(unit, panels)
    cdef const char *blocks[2]
    cdef const char *upcoming[2]
    cdef int i
    for i in range(2):
        blocks[i] = <const char *>(panels + i * depth * LANES)
        upcoming[i] = blocks[i] + 4 * AHEAD
    cdef Product product = Product(inputs.floats + first * inputs.stride, inputs.stride, tokens, &blocks[0],
                                   &upcoming[0], False, out, out_stride)
    multiplier.tiles.multiply_panels(&product, 2, depth)


cdef void read_row(const Matrix *matrix, int row, float *out) noexcept nogil:
    """One row of an fp32 or int8 matrix, with its padding."""
    cdef Unit unit = unit_of(matrix, row // UNIT)
    cdef int k, group, code, depth = unit.groups * GROUP
    cdef const float *floats = <float *>unit.scales
    cdef const uint8_t *codes
    cdef float scale
    row %= UNIT
    if unit.format == CISM_FP32:
        for k in range(depth):
            out[k] = floats[(row // LANES * depth + k) * LANES + row % LANES]
        return
    for group in range(unit.groups):
        scale = floats[row] * unit.scales[scales_offset(CISM_INT8, group) + row]
        codes = unit.codes + group * run_bytes(CISM_INT8)
        for k in range(GROUP):
            code = codes[code_offset(CISM_INT8, unit.plane_stride, k // 4, row) + k % 4]
            out[group * GROUP + k] = (code - 128) * scale
