from cism_core.native.arena cimport Arena
from cism_core.native.kernels cimport Tiles, Transform, Unit, data_bytes, run_bytes
from cism_core.native.team cimport Worker


cdef enum:
    BLOCK_TOKENS = 256  # the most that one task multiplies
    PRODUCTS_FLOATS = 2 * BLOCK_TOKENS * 32  # of a block with two units


cdef struct Matrix:
    Unit first
    int units  # 0 if the model has no such matrix
    const float *bias  # or NULL
    Transform transform  # of its input, if it is quantised
    const float *limits  # the least and the most of an input, and then of an output; or NULL


cdef struct Inputs:  # what some matrices read, in each form that one of them needs
    int id  # under which it is recorded
    float *floats  # (tokens, stride)
    size_t stride
    int groups
    bint quantised  # activations become 8-bit codes
    Transform transform
    char *transformed  # (tokens, token_stride), for quantised matrices; or NULL
    size_t token_stride
    const float *limits  # those of the matrices; or NULL


cdef struct Multiplier:
    const Tiles *tiles
    float *scratch  # (threads, scratch_stride): a unit's weights as floats, and then PRODUCTS_FLOATS
    size_t scratch_stride
    Inputs *own  # (threads,): only their buffers, each for one token of the widest input


# Writes a token's `row` of floats. Several threads may make the same token at once, each in its own row. So
# it must write nothing else but the thread's scratch, unless this is the one call that is `shared`.
ctypedef void (*RowMaker)(void *context, int token, int thread, float *row, bint shared) noexcept nogil


cdef struct Feed:  # how a stage gets its inputs. Each thread has its own copy.
    const Multiplier *multiplier
    const Inputs *inputs
    int tokens
    RowMaker make  # or NULL if an earlier stage has written the floats
    void *context
    bint pending  # the only token has yet to be put in `inputs`
    Inputs own  # that token, once this thread has made it for itself


cdef void finish_input(const Multiplier *multiplier, int thread, const Inputs *inputs,
                       int token) noexcept nogil
cdef void copy_input(const Inputs *source, int token, const Inputs *target, int row) noexcept nogil
cdef void fill_row(void *feed, int token, int thread) noexcept nogil
cdef const Inputs *open_feed(Feed *feed, int task, int thread) noexcept nogil
cdef void multiply(Worker *worker, const Matrix *matrices, int count, Feed *feed, float *out,
                   size_t out_stride) noexcept nogil
cdef void multiply_activated(Worker *worker, const Matrix *gate_up, int activation, Feed *feed, float *out,
                             size_t out_stride) noexcept nogil
cdef void prefetch(Worker *worker, const Matrix *matrices, int count) noexcept nogil
cdef void multiply_unit(const Multiplier *multiplier, int thread, const Matrix *matrix, int index,
                        const Inputs *inputs, int first, int tokens, float *out,
                        size_t out_stride) noexcept nogil
cdef void multiply_panels(const Tiles *tiles, const float *panels, int depth, const float *inputs,
                          size_t stride, int tokens, float *out, size_t out_stride) noexcept nogil
cdef void read_row(const Tiles *tiles, const Matrix *matrix, int row, float *out) noexcept nogil
cdef Matrix borrow_matrix(Arena arena, object packed, int rows, int columns) except *
cdef Transform borrow_transform(Arena arena, object transform, int columns) except *


cdef inline Unit unit_of(const Matrix *matrix, size_t index) noexcept nogil:
    cdef Unit unit = matrix.first
    unit.scales += index * data_bytes(&unit)
    unit.codes += index * unit.groups * run_bytes(unit.format)
    return unit
