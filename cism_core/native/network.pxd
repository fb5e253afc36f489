from cism_core.native.arena cimport Arena
from cism_core.native.builder cimport Builder
from cism_core.native.kernels cimport Tiles
from cism_core.native.matmul cimport Inputs, Matrix
from cism_core.native.sampler cimport Vocabulary
from cism_core.native.workspace cimport Norm, Sublayer, Workspace

cdef enum:
    LOGIT_ROWS = 32  # rows of logits that are held at once


cdef struct Network:
    Workspace workspace
    Matrix embedding
    Matrix position_embedding
    int first_position
    Matrix type_embedding
    float embedding_scale
    # Where the embedding and the head are narrower than the stream: the matrices between, and such rows.
    Matrix widening
    Matrix narrowing
    Inputs narrow
    Sublayer *sublayers  # each layer's mixer, then its feed-forward
    int sublayer_count
    float residual_scale
    Norm final_norm
    float logit_scale
    Matrix head
    Matrix screen  # the head at 4 bits, if logits are screened with it and the best scored again
    int head_site
    float *logits  # (LOGIT_ROWS, logits_stride)
    size_t logits_stride
    Vocabulary vocabulary


cdef void build_network(Network *network, Builder builder, object architecture, int usable,
                        const Tiles *tiles, str kv_precision) except *
cdef void build_scratch(Network *network, Arena arena, int threads) except *
