"""The Python face of a tower's forward pass. Every size is checked here, before a kernel sees it."""

from libc.string cimport memcpy, memset

from cism_core.native.arena cimport Arena
from cism_core.native.builder cimport Builder
from cism_core.native.forward cimport Slice, run_alone
from cism_core.native.kernels cimport LANES, UNIT, count_of, find_activation, find_tiles, round_up
from cism_core.native.matmul cimport Feed, Inputs, Matrix, multiply, multiply_activated, read_row
from cism_core.native.network cimport Network, build_layers, build_scratch, build_workspace
from cism_core.native.paged_attention cimport Token
from cism_core.native.states cimport StateWork
from cism_core.native.team cimport Worker, run_team
from cism_core.native.workspace cimport (
    ATTEND_ONLY, ROW_GAP, SLICE_TOKENS, STORE, WHOLE, Frame, Norm, Workspace, feed_rows,
)

import numpy as np

cdef enum:
    NO_ACTIVATION = -1
    PRODUCT_ROWS = 256  # at once, since a connector's input may be very wide


cdef struct Part:  # a matrix or a norm outside the layers
    Matrix matrices[2]  # the second is empty, since nothing gates the first
    Inputs inputs
    Norm norm
    int outputs
    int width


cdef struct Product:
    const Workspace *workspace
    const Part *part
    int activation
    const float *rows
    int count
    float *out


cdef class TowerPass:
    cdef Network network
    cdef Arena arena, scratch
    cdef Part *parts
    cdef dict numbers  # of the parts, by name
    cdef readonly int threads

    def __cinit__(self, tower, weights, *, str kernel, int threads, bint quantise_activations,
                  str kv_precision):
        self.arena = Arena()
        cdef Builder builder = Builder(self.arena, tower, weights, quantise_activations)
        builder.runs_alone = True
        self.network.workspace.states = <StateWork *>self.arena.zeros(1, sizeof(StateWork))
        build_workspace(&self.network.workspace, builder, tower, find_tiles(kernel), kv_precision,
                        SLICE_TOKENS)
        build_layers(&self.network, builder, tower)
        self.network.residual_scale = 1
        self.parts = <Part *>self.arena.zeros(len(tower.parts), sizeof(Part))
        self.numbers = {spec.part: number for number, spec in enumerate(tower.parts)}
        for number, spec in enumerate(tower.parts):
            build_part(self.parts + <int>number, builder, spec)
        builder.check_all_taken()
        self.set_threads(threads)

    def set_threads(self, int threads):
        if threads < 1:
            raise ValueError("there must be at least one thread")
        cdef Arena scratch = Arena()
        cdef Network network = self.network  # a copy, so that a failure changes nothing
        build_scratch(&network, scratch, threads)
        self.network, self.scratch, self.threads = network, scratch, threads

    def kv_bytes(self, int length):
        return count_of(length, LANES) * self.network.workspace.kv_pool.block_stride

    def store(self, int sublayer, float[:, ::1] rows, const int[:, ::1] coordinates, kv, int start, int end):
        if sublayer % 2:
            raise ValueError("only attention has keys and values")
        self.run(sublayer, STORE, rows, coordinates, kv, start, end)

    def advance(self, int sublayer, float[:, ::1] rows, const int[:, ::1] coordinates, kv, int start,
                int end):
        self.run(sublayer, ATTEND_ONLY, rows, coordinates, kv, start, end)

    cdef void run(self, int sublayer, int attention_pass, float[:, ::1] rows, const int[:, ::1] coordinates,
                  object kv, int start, int end) except *:
        cdef Workspace *workspace = &self.network.workspace
        cdef int i, length = rows.shape[0]
        if not 0 <= sublayer < self.network.sublayer_count or rows.shape[1] != workspace.hidden_size:
            raise ValueError("the tower has no such sublayer, or not for such rows")
        if not 0 <= start < end <= min(length, start + workspace.slice_tokens):
            raise ValueError(f"a call takes from 1 to {workspace.slice_tokens} of the rows")
        if coordinates.shape[0] != length or coordinates.shape[1] != 2:
            raise ValueError("each row needs two coordinates")
        cdef Arena arena = Arena()
        workspace.kv_pool.memory = <char *>arena.borrow(kv, "B", self.kv_bytes(length), True)
        cdef int *table = <int *>arena.zeros(count_of(length, LANES), sizeof(int))
        for i in range(count_of(length, LANES)):
            table[i] = i
        cdef Token *token = <Token *>arena.zeros(end - start, sizeof(Token))
        cdef Slice piece
        piece.network, piece.tokens, piece.count = &self.network, token, end - start
        piece.first_sublayer, piece.attention_pass = sublayer, attention_pass
        for i in range(start, end):
            token.position, token.last_visible, token.row = i, length - 1, &rows[i, 0]
            token.block_tables = <const int **>&table
            token.coordinates[1], token.coordinates[2] = coordinates[i, 0], coordinates[i, 1]
            token += 1
        with nogil:
            run_alone(&piece, self.threads)

    def multiply(self, str part, const float[:, ::1] rows, activation=None):
        cdef Product job = Product(&self.network.workspace, self.find(part), NO_ACTIVATION, NULL, 0, NULL)
        if job.part.inputs.floats == NULL or rows.shape[1] != job.part.width:
            raise ValueError(f"{part} is no matrix for rows of {rows.shape[1]}")
        if activation is not None:
            job.activation = find_activation(activation)
        out = np.empty((rows.shape[0], job.part.matrices[0].units * UNIT), np.float32)
        cdef float[:, ::1] products = out
        cdef int first
        for first in range(0, rows.shape[0], PRODUCT_ROWS):
            job.rows, job.out = &rows[first, 0], &products[first, 0]
            job.count = min(<int>PRODUCT_ROWS, rows.shape[0] - first)
            with nogil:
                run_team(self.threads, multiply_rows, &job)
        return np.ascontiguousarray(out[:, :job.part.outputs])

    def normalise(self, str part, const float[:, ::1] rows, bint centre):
        cdef const Part *own = self.find(part)
        cdef const Workspace *workspace = &self.network.workspace
        if own.norm.weight == NULL or rows.shape[1] != own.width:
            raise ValueError(f"{part} is no norm for rows of {rows.shape[1]}")
        out = np.empty((rows.shape[0], own.width), np.float32)
        cdef float[:, ::1] normed = out
        cdef Arena arena = Arena()
        cdef float *row = <float *>arena.zeros(round_up(own.width, UNIT), sizeof(float))
        cdef int i
        with nogil:
            for i in range(rows.shape[0]):
                memset(row, 0, round_up(own.width, UNIT) * sizeof(float))
                memcpy(row, &rows[i, 0], own.width * sizeof(float))
                workspace.tiles.normalise(row, own.width, centre, workspace.norm_eps, own.norm.weight, row)
                if own.norm.bias != NULL:
                    workspace.tiles.add_scaled(row, own.norm.bias, 1, own.width)
                memcpy(&normed[i, 0], row, own.width * sizeof(float))
        return out

    def read_rows(self, str part, const int[::1] indices):
        cdef const Part *own = self.find(part)
        out = np.empty((indices.shape[0], round_up(own.width, UNIT)), np.float32)
        cdef float[:, ::1] rows = out
        cdef int i
        for i in range(indices.shape[0]):
            if not 0 <= indices[i] < own.outputs:
                raise ValueError(f"{part} has no row {indices[i]}")
            read_row(self.network.workspace.tiles, own.matrices, indices[i], &rows[i, 0])
        return out[:, :own.width]

    cdef const Part *find(self, str part) except NULL:
        return self.parts + <int>self.numbers[part]


cdef void build_part(Part *part, Builder builder, object spec) except *:
    if spec.role == "norm":
        part.norm, part.width = builder.norm(spec.part), spec.shape[0]
        return
    part.outputs, part.width = spec.shape
    part.matrices[0] = builder.matrix(spec.part)
    if spec.input:
        part.inputs = builder.input_rows("part", spec.part, round_up(part.width, UNIT) + ROW_GAP,
                                         PRODUCT_ROWS)


cdef void multiply_rows(void *context, Worker *worker) noexcept nogil:
    cdef const Product *job = <Product *>context
    cdef Frame frame = Frame(worker, job.workspace, NULL, job.count, True, 0, NULL, WHOLE)
    cdef Feed feed = feed_rows(&frame, &job.part.inputs, job.count, copy_row, context)
    cdef size_t stride = job.part.matrices[0].units * UNIT
    if job.activation == NO_ACTIVATION:
        multiply(worker, job.part.matrices, 1, &feed, job.out, stride)
    else:
        multiply_activated(worker, job.part.matrices, job.activation, &feed, job.out, stride)


cdef void copy_row(void *context, int token, int _thread, float *row, bint _shared) noexcept nogil:
    cdef const Product *job = <Product *>context
    memcpy(row, job.rows + <size_t>token * job.part.width, job.part.width * sizeof(float))
