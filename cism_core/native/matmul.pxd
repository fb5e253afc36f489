from libc.stdint cimport uint8_t

from cism_core.native.kernels cimport Group, Tiles
from cism_core.native.team cimport Worker

cdef enum:
    UNIT = 32  # rows in a task: two panels


cdef struct Matrix:
    const uint8_t *data  # NULL if the model has no such matrix
    const float *bias  # or NULL
    int format
    int units
    int groups
    size_t unit_bytes


cdef struct Inputs:
    float *floats  # (tokens, stride)
    size_t stride
    int groups
    Group *codes  # (tokens / 8, groups, 8); NULL if activations stay in fp32


cdef struct Multiplier:
    const Tiles *tiles
    float *unpacked  # (threads, unpacked_stride): a unit's weights as floats, for fp32 activations
    size_t unpacked_stride


cdef void finish_input(const Tiles *tiles, const Inputs *inputs, int token) noexcept nogil
cdef void multiply(Worker *worker, const Multiplier *multiplier, const Matrix *matrices, int count,
                   const Inputs *inputs, int tokens, float *out, size_t out_stride) noexcept nogil
cdef void multiply_unit(const Multiplier *multiplier, int thread, const Matrix *matrix, int unit,
                        const Inputs *inputs, int first, int tokens, float *out, size_t out_stride,
                        const uint8_t *upcoming) noexcept nogil
cdef void read_row(const Matrix *matrix, int row, float *out) noexcept nogil
