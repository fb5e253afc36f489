from cism_core.native.arena cimport Arena
from cism_core.native.kernels cimport Codes, Tiles, Unit, run_bytes, scales_offset
from cism_core.native.team cimport Worker


cdef struct Matrix:
    Unit first
    int units  # 0 if the model has no such matrix
    const float *bias  # or NULL


cdef struct Inputs:
    float *floats  # (tokens, stride)
    size_t stride
    int groups
    Codes codes  # each (tokens / 8, groups, 8); `groups` is NULL if activations stay in fp32
    bint bounded  # the codes are those of isa/bounded_codes.h, and so are the weights that they meet


cdef struct Multiplier:
    const Tiles *tiles
    float *unpacked  # (threads, unpacked_stride): a unit's weights as floats, for fp32 activations
    size_t unpacked_stride


cdef void finish_input(const Tiles *tiles, const Inputs *inputs, int token) noexcept nogil
cdef void copy_input(const Inputs *source, int token, const Inputs *target, int row) noexcept nogil
cdef void multiply(Worker *worker, const Multiplier *multiplier, const Matrix *matrices, int count,
                   const Inputs *inputs, int tokens, float *out, size_t out_stride) noexcept nogil
cdef int block_length(const Matrix *matrix, const Inputs *inputs, int tokens) noexcept nogil
cdef void prefetch(Worker *worker, const Matrix *matrices, int count) noexcept nogil
cdef void multiply_unit(const Multiplier *multiplier, int thread, const Matrix *matrix, int index,
                        const Inputs *inputs, int first, int tokens, float *out,
                        size_t out_stride) noexcept nogil
cdef void read_row(const Matrix *matrix, int row, float *out) noexcept nogil
cdef Matrix borrow_matrix(Arena arena, object packed, int rows, int columns) except *


cdef inline Unit unit_of(const Matrix *matrix, size_t index) noexcept nogil:
    cdef Unit unit = matrix.first
    unit.scales += index * scales_offset(unit.format, unit.groups)
    unit.codes += index * unit.groups * run_bytes(unit.format)
    return unit
