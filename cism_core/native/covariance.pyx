"""The covariance of a matrix's transformed input, and from it the factors of error feedback.

Every sum has a fixed order, as in the forward pass, so the bits depend on neither the kernel nor the threads.
"""

from libc.math cimport sqrtf
from libc.string cimport memcpy, memset

from cism_core.native.arena cimport Arena
from cism_core.native.kernels cimport (
    GROUP, LANES, UNIT, Tiles, Transform, Transformed, count_of, find_tiles, round_up, token_bytes,
)
from cism_core.native.matmul cimport borrow_transform, multiply_panels
from cism_core.native.team cimport Worker, parallel_for, run_team

import numpy as np

cdef enum:
    # Errors are fed back only within a block of columns, which bounds time and memory.
    MOST_COLUMNS = 1024
    WHOLE_COLUMNS = 2048


cdef struct Update:
    const Tiles *tiles
    Transform transform
    int width
    int block
    const size_t *starts  # of each strip
    float *strips
    const float *rows  # (tokens, row_stride)
    size_t row_stride
    int columns
    int tokens
    float *panels  # (width / 16, tokens, 16): the transformed tokens
    float *channels  # (width, tokens + 16): the same, transposed
    float *scratch  # (threads, scratch_stride)
    size_t scratch_stride


cdef struct Factoring:
    const Tiles *tiles
    float *matrix  # (size, stride)
    size_t stride
    int size
    float least_pivot
    float *panels  # (2, size, 16): the unit that is being factored, up to the diagonal


cdef struct Column:  # of units
    const Factoring *job
    int start


cdef int block_of(int width) noexcept:
    if width == WHOLE_COLUMNS:  # one rotation mixes all of it, so half would hide much of its covariance
        return width
    return round_up(count_of(width, count_of(width, MOST_COLUMNS)), GROUP)


cdef list strip_sizes(int width):
    """A strip is 32 columns of a block, from the diagonal down."""
    cdef int block = block_of(width)
    return [(min(width, (start // block + 1) * block) - start) * UNIT for start in range(0, width, UNIT)]


def covariance_bytes(int columns):
    return sum(strip_sizes(round_up(columns, GROUP))) * sizeof(float)


cdef class Covariance:
    cdef Arena arena
    cdef Update update
    cdef object strips, starts
    cdef int threads
    cdef readonly int tokens

    def __cinit__(self, transform, int columns, str kernel, int threads):
        cdef int width = round_up(columns, GROUP)
        self.arena, self.threads = Arena(), threads
        self.starts = np.cumsum([0, *strip_sizes(width)], dtype=np.uintp)
        self.strips = np.zeros(self.starts.max(), np.float32)
        self.update.tiles = find_tiles(kernel)
        self.update.transform = borrow_transform(self.arena, transform, columns)
        self.update.width, self.update.block, self.update.columns = width, block_of(width), columns
        self.update.starts = <size_t *>self.arena.borrow(self.starts.view(np.uint8), "B", self.starts.nbytes)
        self.update.strips = <float *>self.arena.borrow(self.strips, "f", self.strips.size, True)

    def add(self, const float[:, :] rows):
        if rows.shape[1] != self.update.columns or rows.strides[1] != sizeof(float) or rows.strides[0] < 0:
            raise ValueError(f"each row must be {self.update.columns} floats in a run")
        if not rows.shape[0]:
            return
        cdef Arena arena = Arena()
        cdef Update job = self.update
        job.rows, job.row_stride, job.tokens = &rows[0, 0], rows.strides[0] // sizeof(float), rows.shape[0]
        job.panels = <float *>arena.zeros(<size_t>job.width * job.tokens, sizeof(float))
        job.channels = <float *>arena.zeros(<size_t>job.width * (job.tokens + LANES), sizeof(float))
        job.scratch_stride = job.block * UNIT + 2 * job.width + token_bytes(job.width // GROUP, True)
        job.scratch = <float *>arena.zeros(self.threads * job.scratch_stride, sizeof(float))
        with nogil:
            run_team(self.threads, update_program, &job)
        self.tokens += job.tokens

    @property
    def block(self):
        return self.update.block

    def feedback(self, float damping):
        cdef int width = self.update.width, block = self.update.block, first, size
        cdef Arena arena = Arena()
        cdef Factoring job = Factoring(self.update.tiles, NULL, block, 0, 0,
                                       <float *>arena.zeros(block * UNIT, sizeof(float)))
        factors = np.zeros((width, block), np.float32)
        for first in range(0, width, UNIT):
            strip = self.strips[self.update.starts[first // UNIT] : self.update.starts[first // UNIT + 1]]
            factors[first : first + strip.size // UNIT, first % block :][:, :UNIT] = strip.reshape(-1, UNIT)
        for first in range(0, width, block):
            size = min(block, width - first)
            job.matrix, job.size = <float *>arena.borrow(factors[first:], "f", size * block, True), size
            job.least_pivot = add_damping(&job, damping)
            with nogil:
                run_team(self.threads, factor_program, &job)
        return factors


cdef void update_program(void *context, Worker *worker) noexcept nogil:
    cdef const Update *job = <Update *>context
    parallel_for(worker, job.tokens, transform_task, context)
    parallel_for(worker, job.width // LANES, transpose_task, context)
    parallel_for(worker, job.width // UNIT, strip_task, context)


cdef void transform_task(void *context, int token, int thread) noexcept nogil:
    """Each token is taken at the size of its 8-bit codes, so that a few massive ones do not hide the rest."""
    cdef const Update *job = <Update *>context
    cdef float *row = job.scratch + thread * job.scratch_stride
    cdef float *turned = row + job.width
    cdef Transformed *coded = <Transformed *>(turned + job.width)
    cdef int piece, lane
    memset(row + job.columns, 0, (job.width - job.columns) * sizeof(float))
    memcpy(row, job.rows + token * job.row_stride, job.columns * sizeof(float))
    job.tiles.transform_token(&job.transform, row, turned, coded)
    job.tiles.quantise_token(turned, job.width // GROUP, coded)
    if not coded.scale > 1e-17:  # which leaves out a token that is not finite too
        return
    cdef float inverse = 1 / coded.scale
    for piece in range(job.width // LANES):
        for lane in range(LANES):
            job.panels[(<size_t>piece * job.tokens + token) * LANES + lane] = turned[lane] * inverse
        turned += LANES


cdef void transpose_task(void *context, int piece, int _thread) noexcept nogil:
    cdef const Update *job = <Update *>context
    cdef const float *panel = job.panels + <size_t>piece * job.tokens * LANES
    cdef float *out = job.channels + <size_t>piece * LANES * (job.tokens + LANES)
    cdef int lane, token
    for lane in range(LANES):
        for token in range(job.tokens):
            out[lane * (job.tokens + LANES) + token] = panel[token * LANES + lane]


cdef void strip_task(void *context, int strip, int thread) noexcept nogil:
    cdef const Update *job = <Update *>context
    cdef size_t first = strip * UNIT, stride = job.tokens + LANES
    cdef int size = job.starts[strip + 1] - job.starts[strip]
    cdef float *products = job.scratch + thread * job.scratch_stride
    multiply_panels(job.tiles, job.panels + first * job.tokens, job.tokens, job.channels + first * stride,
                    stride, size // UNIT, products, UNIT)
    job.tiles.add_scaled(job.strips + job.starts[strip], products, 1, size)


cdef float add_damping(const Factoring *job, float damping) noexcept:
    """Adds a share of the diagonal's mean to it. Gives a pivot that only rounding errors could go below."""
    cdef double total = 0
    cdef int i
    for i in range(job.size):
        total += job.matrix[i * job.stride + i]
    cdef float added = damping * total / job.size if total > 0 else 1
    for i in range(job.size):
        job.matrix[i * job.stride + i] += added
    return added / 2


cdef void factor_program(void *context, Worker *worker) noexcept nogil:
    """Cholesky's L replaces the lower triangle, 32 columns at a time. L[j][k] / L[k][k] goes to [k][j]."""
    cdef Column column = Column(<Factoring *>context, 0)
    while column.start < column.job.size:
        parallel_for(worker, 1, diagonal_task, &column)
        parallel_for(worker, (column.job.size - column.start) // UNIT - 1, below_task, &column)
        column.start += UNIT


cdef void read_remainder(const Factoring *job, int first, int start, float *out) noexcept nogil:
    """32 rows of the columns from `start`, less what earlier columns account for, as (column, row)."""
    cdef float earlier[UNIT * UNIT]
    cdef const float *rows = job.matrix + first * job.stride
    cdef int row, k
    multiply_panels(job.tiles, job.panels, start, rows, job.stride, UNIT, earlier, UNIT)
    for row in range(UNIT):
        for k in range(UNIT):
            out[k * UNIT + row] = rows[row * job.stride + start + k] - earlier[row * UNIT + k]


cdef void write_column(const Factoring *job, int first, int k, float *values) noexcept nogil:
    """Makes what remains of column `k` in 32 rows a part of L, and stores what is below the diagonal."""
    cdef float inverse = 1 / job.matrix[k * job.stride + k]
    cdef int row
    for row in range(max(0, k + 1 - first), UNIT):
        values[row] *= inverse
        job.matrix[(first + row) * job.stride + k] = values[row]
        job.matrix[k * job.stride + first + row] = values[row] * inverse


cdef void diagonal_task(void *context, int _task, int _thread) noexcept nogil:
    cdef const Factoring *job = (<Column *>context).job
    cdef int row, k, start = (<Column *>context).start
    cdef float values[UNIT * UNIT]
    for row in range(UNIT):
        for k in range(start):
            job.panels[(row // LANES * start + k) * LANES + row % LANES] = \
                job.matrix[(start + row) * job.stride + k]
    read_remainder(job, start, start, values)
    for k in range(UNIT):
        eliminate(job, start, k, values)
        job.matrix[(start + k) * (job.stride + 1)] = sqrtf(max(values[k * UNIT + k], job.least_pivot))
        write_column(job, start, start + k, values + k * UNIT)


cdef void below_task(void *context, int task, int _thread) noexcept nogil:
    cdef const Factoring *job = (<Column *>context).job
    cdef int k, start = (<Column *>context).start, first = start + (task + 1) * UNIT
    cdef float values[UNIT * UNIT]
    read_remainder(job, first, start, values)
    for k in range(UNIT):
        eliminate(job, start, k, values)
        write_column(job, first, start + k, values + k * UNIT)


cdef inline void eliminate(const Factoring *job, int start, int k, float *values) noexcept nogil:
    """Takes from column `k` of `values` what the finished columns before it account for."""
    cdef const float *own = job.matrix + (start + k) * job.stride + start
    cdef float factor
    cdef int j, row
    for j in range(k):
        factor = own[j]
        for row in range(UNIT):
            values[k * UNIT + row] -= factor * values[j * UNIT + row]
