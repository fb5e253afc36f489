from libc.math cimport copysignf, fabsf
from libc.stdint cimport int8_t, int32_t, uint8_t, uint16_t, uint32_t


cdef extern from "isa/tiles.h" nogil:
    enum:
        LANES "CISM_LANES"
        UNIT "CISM_UNIT"
        PLANES "CISM_PLANES"
        GROUP "CISM_GROUP"
        STRIP "CISM_STRIP"
        SPAN "CISM_SPAN"
        RUN "CISM_RUN"
        MOST_APART "CISM_MOST_APART"
        SPARE_TOKENS "CISM_SPARE_TOKENS"
        WEIGHT_ZERO "CISM_WEIGHT_ZERO"
        CISM_FP32
        CISM_INT8
        CISM_INT6
        CISM_INT5
        CISM_INT4
        CISM_FP4
        CISM_SILU
        CISM_GELU_TANH
        CISM_GELU
        CISM_SIGMOID

    int high_bits "cism_high_bits"(int format)
    uint8_t weight_of "cism_weight"(int format, int code)
    size_t run_bytes "cism_run_bytes"(int format)
    size_t token_bytes "cism_token_bytes"(size_t groups, bint quantised)
    size_t head_bytes "cism_head_bytes"(size_t width)

    ctypedef struct Unit "cism_unit":
        int format
        int groups
        int apart
        uint8_t *scales
        uint8_t *codes
        size_t plane_stride

    size_t data_bytes "cism_data_bytes"(const Unit *unit)
    void store_group "cism_store_group"(const Unit *unit, size_t group, const uint8_t *codes)

    ctypedef struct Transform "cism_transform":
        int groups
        int apart
        const int32_t *channels
        const float *means
        const float *factors

    ctypedef struct Transformed "cism_token":
        float scale
        int8_t *codes

    ctypedef struct Batch "cism_batch":
        const char *tokens
        size_t token_stride
        int count
        const float *bias
        float *out
        size_t out_stride
        void *scratch

    ctypedef struct Product "cism_product":
        const float *inputs
        size_t input_stride
        int rows
        const char **blocks
        const char **upcoming
        bint half
        float *out
        size_t out_stride

    ctypedef struct View "cism_view":
        int first
        int last

    ctypedef struct Span "cism_span":
        const float *queries
        const View *views
        int rows
        int width
        int start
        int runs
        const char **blocks
        const char **upcoming
        int upcoming_runs
        float *scratch
        float *out

    ctypedef struct Strip "cism_strip":
        const float *before
        float *after
        const float *upcoming
        int rows
        int tokens
        size_t stride

    ctypedef struct Access "cism_access":
        const float *keys
        const float *queries
        float *values
        const float *decay
        const float *strength

    ctypedef struct Timing "cism_timing":
        int heads
        const float *step_bias
        const float *log_rates
        float least_step
        float most_step

    ctypedef struct Tiles "cism_tiles":
        const char *name
        void (*multiply_int8)(const Unit *unit, const Batch *batch) noexcept nogil
        void (*multiply_panels)(const Product *product, int count, int depth) noexcept nogil
        void (*mix_values)(const Product *product, int positions, int width) noexcept nogil
        void (*scale_heads)(float *x, int heads, int mixed, int width, float *scales) noexcept nogil
        void (*encode_query)(const float *query, float scale, int width, float *out) noexcept nogil
        void (*encode_kv)(const float *key, const float *value, float key_scale, float value_scale, int width,
                          int slot, char *block) noexcept nogil
        void (*attend_codes)(const Span *span) noexcept nogil
        void (*transform_token)(const Transform *transform, const float *x, float *out,
                                Transformed *token) noexcept nogil
        void (*quantise_token)(const float *transformed, int groups, Transformed *token) noexcept nogil
        void (*finish_dots)(const Unit *unit, const Batch *batch) noexcept nogil
        void (*narrow)(const float *x, int count, uint16_t *out) noexcept nogil
        void (*normalise)(const float *x, int count, bint centre, float eps, const float *weight,
                          float *out) noexcept nogil
        void (*activate)(int kind, float *x, const float *times, int count) noexcept nogil
        void (*activate_unit)(int kind, const float *x, const float *times, int tokens, float *out,
                              size_t out_stride) noexcept nogil
        void (*add_scaled)(float *total, const float *x, float scale, int count) noexcept nogil
        void (*turn_head)(const float *x, const float *turns, int pairs, int size, float scale,
                          float *out) noexcept nogil
        void (*convolve)(const Strip *strip, const float *taps, const float *x, float *out) noexcept nogil
        void (*decay_sums)(const Strip *strip, const float *decays, const float *keys,
                           float *values) noexcept nogil
        void (*write_and_read)(const Strip *strip, const Access *first) noexcept nogil
        void (*find_decays)(const Timing *timing, float *steps, float *decays) noexcept nogil
        float (*maximum)(const float *x, int count) noexcept nogil
        float (*exponentiate)(const float *x, int count, float peak, float scale, float *out) noexcept nogil
        int (*find_above)(const float *x, int start, int count, float floor) noexcept nogil
        void (*merge_softmax)(float *whole, const float *piece, int width) noexcept nogil
        void (*rotate_row)(const Transform *transform, float *weights, const Unit *unit,
                           int row) noexcept nogil
        void (*round_row)(const float *rotated, const Unit *unit, int row) noexcept nogil
        void (*unpack_row)(const Transform *transform, const Unit *unit, int row, float *out) noexcept nogil
        void (*unpack)(const Unit *unit, float *panels) noexcept nogil
        uint32_t (*scan)(const uint8_t *data, size_t size) noexcept nogil
        size_t (*spin)(int rounds, uint32_t *checksum) noexcept nogil


cdef const Tiles *find_tiles(str name) except NULL
cdef int find_activation(str name) except -1


cdef inline int count_of(int size, int unit) noexcept nogil:
    """How many units it takes to cover `size`."""
    return (size + unit - 1) // unit


cdef inline int round_up(int size, int unit) noexcept nogil:
    return count_of(size, unit) * unit


cdef inline void soft_cap(const Tiles *tiles, float cap, float *x, int count, float *fades) noexcept nogil:
    """Replaces each x with cap * tanh(x / cap), or with NaN if it is not finite. `fades` is scratch."""
    cdef float one = 1
    cdef int i
    for i in range(count):
        fades[i] = -fabsf(x[i])
    tiles.exponentiate(fades, count, 0, 2 / cap, fades)  # exp(-2 |x| / cap)
    for i in range(count):
        x[i] = copysignf(cap * (one - fades[i]) / (one + fades[i]), x[i]) + (x[i] - x[i])
