"""Packs float matrices into the layouts that the tiles read, and reads packed memory back."""

from libc.stdint cimport uint8_t, uint32_t
from libc.string cimport memset

from cism_core.native.arena cimport Arena
from cism_core.native.kernels cimport (
    CISM_FP4, CISM_FP32, CISM_INT4, CISM_INT8, GROUP, LANES, Tiles, cism_panel_bytes, count_of, find_tiles,
)
from cism_core.native.matmul cimport UNIT
from cism_core.native.team cimport Worker, run_team, share

FORMATS = {"fp32": CISM_FP32, "int8": CISM_INT8, "int4": CISM_INT4, "fp4": CISM_FP4}

cdef enum:
    SCAN_BYTES = 1 << 20


cdef struct Packing:
    const Tiles *tiles
    int format
    const float *weights  # (rows, columns)
    int rows
    int columns
    const float *importance  # (groups * 32,)
    float *panels  # (threads, groups * 32, 16)
    uint8_t *out


cdef struct Scan:
    const Tiles *tiles
    const uint8_t *data
    size_t size
    uint32_t *seen  # (threads,)


def packed_bytes(str format, int rows, int columns):
    return 2 * count_of(rows, UNIT) * cism_panel_bytes(FORMATS[format], count_of(columns, GROUP))


def pack(const float[:, ::1] weights, str format, const float[::1] importance, uint8_t[::1] out, str kernel,
         int threads):
    cdef int k, rows = weights.shape[0], columns = weights.shape[1]
    if out.shape[0] != packed_bytes(format, rows, columns):
        raise ValueError("the output is not the size of the packed matrix")
    if importance is not None and importance.shape[0] != columns:
        raise ValueError("there must be one importance for each column")
    cdef Arena arena = Arena()
    cdef size_t depth = count_of(columns, GROUP) * GROUP
    cdef float *padded = <float *>arena.zeros(depth, sizeof(float))
    for k in range(columns):
        padded[k] = 1 if importance is None else importance[k]
    cdef Packing job = Packing(find_tiles(kernel), FORMATS[format], &weights[0, 0], rows, columns, padded,
                               <float *>arena.zeros(threads * depth * LANES, sizeof(float)), &out[0])
    with nogil:
        run_team(threads, pack_program, &job)


cdef void pack_program(void *context, Worker *worker) noexcept nogil:
    share(worker, 2 * count_of((<Packing *>context).rows, UNIT), pack_panel, context)


cdef void pack_panel(void *context, int task, int thread) noexcept nogil:
    cdef const Packing *job = <Packing *>context
    cdef int lane, k, groups = count_of(job.columns, GROUP)
    cdef uint8_t *out = job.out + task * cism_panel_bytes(job.format, groups)
    cdef float *panel = <float *>out if job.format == CISM_FP32 else job.panels + thread * groups * GROUP * LANES
    cdef const float *rows = job.weights + <size_t>task * LANES * job.columns
    memset(panel, 0, cism_panel_bytes(CISM_FP32, groups))
    for k in range(job.columns):
        for lane in range(min(LANES, job.rows - task * LANES)):
            panel[k * LANES + lane] = rows[lane * job.columns + k]
    if job.format != CISM_FP32:
        job.tiles.pack(job.format, panel, groups, job.importance, out)


def scan(const uint8_t[::1] data, str kernel, int threads):
    cdef Arena arena = Arena()
    cdef Scan job = Scan(find_tiles(kernel), &data[0], data.shape[0],
                         <uint32_t *>arena.zeros(threads, sizeof(uint32_t)))
    with nogil:
        run_team(threads, scan_program, &job)


cdef void scan_program(void *context, Worker *worker) noexcept nogil:
    share(worker, count_of((<Scan *>context).size // 64, SCAN_BYTES // 64), scan_piece, context)


cdef void scan_piece(void *context, int task, int thread) noexcept nogil:
    cdef const Scan *job = <Scan *>context
    cdef size_t start = <size_t>task * SCAN_BYTES
    job.seen[thread] ^= job.tiles.scan(job.data + start, min(<size_t>SCAN_BYTES, job.size - start))
