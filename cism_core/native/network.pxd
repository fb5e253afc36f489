from cism_core.native.arena cimport Arena
from cism_core.native.attention cimport Attention, Schedule, Token
from cism_core.native.kernels cimport Tiles
from cism_core.native.matmul cimport Inputs, Matrix, Multiplier
from cism_core.native.sampler cimport Choice, Vocabulary

cdef enum:
    SLICE_TOKENS = 256  # a step runs in slices of this many tokens, which bounds the scratch
    LOGIT_ROWS = 32  # and holds this many rows of logits at once

cdef enum Stage:
    NORM, QKV, ROTATE, ATTEND, OUTPUT, GATE_UP, ACTIVATE, DOWN, HEAD, SAMPLE, STAGES

cdef enum Site:  # the inputs of a layer's matrices
    ATTENTION_INPUT, OUTPUT_INPUT, MLP_INPUT, DOWN_INPUT, SITES


cdef struct Norm:
    const float *weight  # NULL if the model has no such norm
    const float *bias  # or NULL


cdef struct Rope:
    int pairs
    const float *frequencies
    float magnitude
    float *turns  # (SLICE_TOKENS, 2, pairs): cosines, then sines


cdef struct Layer:
    Norm attention_norm, query_norm, key_norm, output_norm, mlp_norm, down_norm
    Matrix qkv[3]
    Matrix output
    Matrix gate_up[2]  # without a gate, `up` comes first
    Matrix down
    const Rope *rope  # or NULL
    int window  # or 0


cdef struct Network:
    const Tiles *tiles
    int hidden_size
    int heads
    int layer_count
    int rope_count
    int activation
    bint centre  # LayerNorm, not RMSNorm
    float norm_eps
    float attention_scale
    float embedding_scale
    float residual_scale
    float logit_scale
    Matrix embedding, position_embedding, head
    Matrix screen  # the head at 4 bits, if logits are screened with it and the leaders scored again
    Norm final_norm
    Layer *layers
    Rope *ropes
    Attention attention
    Multiplier multiplier
    Vocabulary vocabulary

    # Buffers, with a row for each token of a slice
    float *stream  # (hidden,): the residual stream
    float *branch  # (hidden,): what attention or the MLP adds to it
    Inputs normed  # (hidden,)
    float *qkv  # (queries + keys + values,)
    size_t qkv_stride
    Inputs attended  # (heads * head_size,)
    Inputs activated  # (gate + up,): the gate's place takes the product
    float *logits  # (LOGIT_ROWS, vocabulary)
    # Scratch, with a row for each thread
    float *heads_scratch  # (2, attention width)
    float *attention_scratch

    double *squares  # (layers + 1, SITES, widest) while calibrating: each input's sum of squares
    int widest
    double *seconds  # (STAGES,) while profiling


cdef struct Slice:
    const Network *network
    const Token *tokens
    int count
    int first_index  # of its first token, in the step
    Schedule schedule
    Choice *choices
    int choice_count


cdef void build_network(Network *network, Arena arena, object architecture, object weights, int usable,
                        const Tiles *tiles, bint quantise, bint half) except *
cdef void build_scratch(Network *network, Arena arena, int threads) except *
