from cism_core.native.arena cimport Arena
from cism_core.native.builder cimport Builder
from cism_core.native.kernels cimport Tiles
from cism_core.native.layers.per_layer_input cimport PerLayerEmbedding
from cism_core.native.matmul cimport Inputs, Matrix
from cism_core.native.paged_attention cimport Token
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
    # Where the embedding and the head are narrower than the residual: the matrices between.
    Matrix widening
    Matrix narrowing
    Inputs widening_input
    Inputs final  # `Workspace.normed` after the final norm, which `narrowing` or else the head reads
    const PerLayerEmbedding *per_layer  # or NULL
    Sublayer *sublayers  # in the order that they run
    int sublayer_count
    int kv_depth  # the sublayers from here on store nothing, so only readouts need them
    Token *kept_tokens  # (slice_tokens,): those of a slice that go through these
    float residual_scale
    Norm final_norm
    float logit_scale
    float logit_cap  # or 0
    Matrix head
    Inputs head_input
    float *logits  # (LOGIT_ROWS, logits_stride)
    size_t logits_stride
    Vocabulary vocabulary


cdef void build_network(Network *network, Builder builder, object architecture, int usable,
                        const Tiles *tiles, str kv_precision, int slice_tokens) except *
cdef void build_workspace(Workspace *workspace, Builder builder, object architecture, const Tiles *tiles,
                          str kv_precision, int slice_tokens) except *
cdef void build_layers(Network *network, Builder builder, object architecture) except *
cdef void build_scratch(Network *network, Arena arena, int threads) except *
