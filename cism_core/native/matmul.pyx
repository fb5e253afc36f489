"""Packed matrices times a batch of tokens."""

from cism_core.native.kernels cimport (
    CISM_FP32, GROUP, LANES, TOKEN_TILE, Product, cism_header_bytes, count_of,
)
from cism_core.native.team cimport prefetch, share


cdef struct Job:
    const Multiplier *multiplier
    const Matrix *matrices
    const Inputs *inputs
    int tokens
    float *out
    size_t out_stride


cdef inline Group *codes_of(const Inputs *inputs, int token) noexcept nogil:
    return inputs.codes + token // TOKEN_TILE * TOKEN_TILE * inputs.groups + token % TOKEN_TILE


cdef void finish_input(const Tiles *tiles, const Inputs *inputs, int token) noexcept nogil:
    """Makes a token's row of floats ready to be multiplied."""
    if inputs.codes != NULL:
        tiles.quantise(inputs.floats + token * inputs.stride, inputs.groups, codes_of(inputs, token))


cdef void multiply(Worker *worker, const Multiplier *multiplier, const Matrix *matrices, int count,
                   const Inputs *inputs, int tokens, float *out, size_t out_stride) noexcept nogil:
    """One stage for `count` matrices that share their inputs. Their outputs lie side by side."""
    cdef Job job = Job(multiplier, matrices, inputs, tokens, out, out_stride)
    cdef int i, units = 0
    for i in range(count):
        units += matrices[i].units
    share(worker, units, multiply_task, &job)


cdef void multiply_task(void *context, int task, int thread) noexcept nogil:
    cdef const Job *job = <Job *>context
    cdef const Matrix *matrix = job.matrices
    cdef int unit = task
    while unit >= matrix.units:
        unit -= matrix.units
        matrix += 1
    # Matrices lie in the order of their use, so what follows a unit is what this thread wants next.
    multiply_unit(job.multiplier, thread, matrix, unit, job.inputs, 0, job.tokens, job.out + task * UNIT,
                  job.out_stride, matrix.data + (unit + 1) * matrix.unit_bytes)


cdef void multiply_unit(const Multiplier *multiplier, int thread, const Matrix *matrix, int unit,
                        const Inputs *inputs, int first, int tokens, float *out, size_t out_stride,
                        const uint8_t *upcoming) noexcept nogil:
    """32 outputs for `tokens` tokens from `first`, which starts a tile unless the token is alone."""
    cdef const uint8_t *panels = matrix.data + unit * matrix.unit_bytes
    cdef int token, i
    if inputs.codes != NULL:
        multiply_codes(multiplier.tiles, matrix, panels, codes_of(inputs, first), tokens, out, out_stride,
                       upcoming)
    else:
        multiply_floats(multiplier, thread, matrix, panels, inputs, first, tokens, out, out_stride, upcoming)
    if matrix.bias != NULL:
        for token in range(tokens):
            for i in range(UNIT):
                out[token * out_stride + i] += matrix.bias[unit * UNIT + i]


cdef inline void multiply_codes(const Tiles *tiles, const Matrix *matrix, const uint8_t *panels,
                                const Group *codes, int tokens, float *out, size_t out_stride,
                                const uint8_t *upcoming) noexcept nogil:
    cdef int tile, passes = count_of(tokens, TOKEN_TILE)
    cdef size_t line, lines = matrix.unit_bytes // 64 // passes + 1
    # Over a few passes the tile prefetches as it reads. Over many, each pass asks for a few lines.
    cdef bint spread = lines <= 24
    for tile in range(passes):
        if spread and passes > 1:
            for line in range(tile * lines, (tile + 1) * lines):
                prefetch(upcoming + 64 * line)
        tiles.multiply_codes(matrix.format, panels, matrix.groups, codes + tile * TOKEN_TILE * matrix.groups,
                             min(TOKEN_TILE, tokens - tile * TOKEN_TILE),
                             out + tile * TOKEN_TILE * out_stride, out_stride,
                             upcoming if tile == passes - 1 and not spread else NULL)


cdef inline void multiply_floats(const Multiplier *multiplier, int thread, const Matrix *matrix,
                                 const uint8_t *panels, const Inputs *inputs, int first, int tokens,
                                 float *out, size_t out_stride, const uint8_t *upcoming) noexcept nogil:
    cdef const char *blocks[2]
    cdef const char *ahead[2]
    cdef float *unpacked
    cdef int i, depth = matrix.groups * GROUP
    for i in range(2):
        blocks[i] = <const char *>panels + i * matrix.unit_bytes // 2
        ahead[i] = <const char *>upcoming + i * matrix.unit_bytes // 2
        if matrix.format != CISM_FP32:
            unpacked = multiplier.unpacked + thread * multiplier.unpacked_stride + i * depth * LANES
            multiplier.tiles.unpack(matrix.format, <const uint8_t *>blocks[i], matrix.groups, unpacked)
            blocks[i] = <const char *>unpacked
    cdef Product product = Product(inputs.floats + first * inputs.stride, inputs.stride, tokens,
                                   &blocks[0], &ahead[0], False, out, out_stride)
    multiplier.tiles.multiply_panels(&product, 2, depth)


cdef void read_row(const Matrix *matrix, int row, float *out) noexcept nogil:
    """One row of an fp32 or int8 matrix, with its padding."""
    cdef const uint8_t *panel = matrix.data + row // LANES * (matrix.unit_bytes // 2)
    cdef const uint8_t *codes = panel + cism_header_bytes(matrix.format, matrix.groups)
    cdef int k, lane = row % LANES
    cdef float scale
    for k in range(matrix.groups * GROUP):
        if matrix.format == CISM_FP32:
            out[k] = (<const float *>panel)[k * LANES + lane]
        else:
            scale = (<const float *>panel)[lane] * panel[64 + k // GROUP * LANES + lane]
            out[k] = (codes[k // 4 * 64 + 4 * lane + k % 4] - 128) * scale
