"""Packs float matrices into the layouts that the tiles read, and reads packed memory back."""

from libc.stdint cimport uint8_t, uint32_t
from libc.string cimport memset

from cism_core.native.arena cimport Arena
from cism_core.native.kernels cimport (
    CISM_FP32, GROUP, LANES, UNIT, Tiles, Unit, count_of, find_tiles, round_up,
)
from cism_core.native.matmul cimport Matrix, borrow_matrix, unit_of
from cism_core.native.team cimport Worker, parallel_for, run_team

cdef enum:
    SCAN_BYTES = 1 << 20


cdef struct Packing:
    const Tiles *tiles
    Matrix out
    const float *weights  # (rows, columns)
    int rows
    int columns
    const float *importance  # (groups * 32,)
    bint search
    bint bounded
    float *panels  # (threads, 2, groups * 32, 16)


cdef struct Scan:
    const Tiles *tiles
    const uint8_t *data
    size_t size
    uint32_t *seen  # (threads,)


def pack(const float[:, ::1] weights, const float[::1] importance, out, str kernel, int threads):
    cdef int k, rows = weights.shape[0], columns = weights.shape[1]
    if importance is not None and importance.shape[0] != columns:
        raise ValueError("there must be one importance for each column")
    cdef Arena arena = Arena()
    cdef size_t depth = round_up(columns, GROUP)
    cdef float *padded = <float *>arena.zeros(depth, sizeof(float))
    for k in range(columns):
        padded[k] = 1 if importance is None else importance[k]
    cdef float *panels = <float *>arena.zeros(threads * depth * UNIT, sizeof(float))
    cdef Packing job = Packing(find_tiles(kernel), borrow_matrix(arena, out, rows, columns), &weights[0, 0],
                               rows, columns, padded, importance is not None, out.format == "bounded-int8",
                               panels)
    with nogil:
        run_team(threads, pack_program, &job)


cdef void pack_program(void *context, Worker *worker) noexcept nogil:
    parallel_for(worker, (<Packing *>context).out.units, pack_unit, context)


cdef void pack_unit(void *context, int task, int thread) noexcept nogil:
    cdef const Packing *job = <Packing *>context
    cdef Unit unit = unit_of(&job.out, task)
    cdef int row, k, depth = unit.groups * GROUP
    cdef float *panels = job.panels + thread * depth * UNIT
    if unit.format == CISM_FP32:
        panels = <float *>unit.scales
    cdef const float *rows = job.weights + <size_t>task * UNIT * job.columns
    memset(panels, 0, depth * UNIT * sizeof(float))
    for k in range(job.columns):
        for row in range(min(UNIT, job.rows - task * UNIT)):
            panels[(row // LANES * depth + k) * LANES + row % LANES] = rows[row * job.columns + k]
    if unit.format != CISM_FP32:
        job.tiles.pack(panels, job.importance, job.search, job.bounded, &unit)


def scan(const uint8_t[::1] data, str kernel, int threads):
    cdef Arena arena = Arena()
    cdef Scan job = Scan(find_tiles(kernel), &data[0], data.shape[0],
                         <uint32_t *>arena.zeros(threads, sizeof(uint32_t)))
    with nogil:
        run_team(threads, scan_program, &job)


cdef void scan_program(void *context, Worker *worker) noexcept nogil:
    parallel_for(worker, count_of((<Scan *>context).size // 64, SCAN_BYTES // 64), scan_piece, context)


cdef void scan_piece(void *context, int task, int thread) noexcept nogil:
    cdef const Scan *job = <Scan *>context
    cdef size_t start = <size_t>task * SCAN_BYTES
    job.seen[thread] ^= job.tiles.scan(job.data + start, min(<size_t>SCAN_BYTES, job.size - start))
