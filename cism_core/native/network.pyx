"""Turns an architecture and its packed weights into the structs and buffers of the forward pass."""

from cism_core.native.kernels cimport GROUP, SPARE_TOKENS, UNIT, round_up, token_bytes
from cism_core.native.layers.attention cimport build_attention
from cism_core.native.layers.decaying_sum cimport build_decaying_sum
from cism_core.native.layers.experts cimport build_experts
from cism_core.native.layers.linear_attention cimport build_delta_net, build_mamba2
from cism_core.native.layers.mlp cimport build_mlp
from cism_core.native.layers.per_layer_input cimport build_per_layer_embedding, build_per_layer_input
from cism_core.native.layers.short_convolution cimport build_short_convolution
from cism_core.native.matmul cimport PRODUCTS_FLOATS
from cism_core.native.paged_attention cimport KvPool, describe_pool, place_caches
from cism_core.native.sampler cimport prepare_scratch
from cism_core.native.workspace cimport ROW_GAP

from cism_core.api.chunks import MAX_TWO_WAY_TOKENS
from cism_core.models.experts import Experts
from cism_core.models.layers import Attention, Mlp, PerLayerInput
from cism_core.models.recurrent import DecayingSum, GatedDeltaNet, Mamba2, ShortConvolution


cdef void build_network(Network *network, Builder builder, object architecture, int usable,
                        const Tiles *tiles, str kv_precision, int slice_tokens) except *:
    """`usable` counts the token ids that may be sampled. The workspace must have its `states` already."""
    build_workspace(&network.workspace, builder, architecture, tiles, kv_precision, slice_tokens)

    network.embedding = builder.matrix("embedding")
    network.position_embedding = builder.matrix("position_embedding")
    network.first_position = architecture.first_position
    network.type_embedding = builder.matrix("type_embedding")
    network.embedding_scale = architecture.embedding_scale
    cdef int narrow = architecture.embedding_size
    if narrow:
        network.widening = builder.matrix("widening")
        network.narrowing = builder.matrix("narrowing")
        network.widening_input = builder.inputs("narrow", "widening", round_up(narrow, UNIT) + ROW_GAP)
    if architecture.table:
        network.per_layer = build_per_layer_embedding(builder, architecture)

    build_layers(network, builder, architecture)
    network.residual_scale = architecture.residual_scale

    build_head(network, builder, architecture, usable)
    builder.check_all_taken()


cdef void build_layers(Network *network, Builder builder, object architecture) except *:
    network.sublayer_count = len(list(architecture.sublayers()))
    network.sublayers = <Sublayer *>builder.arena.zeros(network.sublayer_count, sizeof(Sublayer))
    network.kv_depth = architecture.kv_depth
    network.kept_tokens = <Token *>builder.arena.zeros(network.workspace.slice_tokens, sizeof(Token))
    cdef int index = 0
    for number, layer in enumerate(architecture.layers):
        builder.layer, builder.prefix = number, f"{number}."
        for kind in layer.sublayers:
            builder.for_readouts = index >= network.kv_depth and not builder.runs_alone
            build_sublayer(network.sublayers + index, builder, kind)
            if index:
                network.sublayers[index - 1].following = network.sublayers + index
            index += 1
        network.sublayers[index - 1].added_row = number + 1 if number < architecture.added_rows else 0
        network.sublayers[index - 1].residual_scale = builder.vector(builder.prefix + "layer_scale")
    builder.prefix = ""


cdef void build_sublayer(Sublayer *sublayer, Builder builder, object kind) except *:
    sublayer.norm_replaces_residual = kind.norm_replaces_residual
    if isinstance(kind, Attention):
        build_attention(sublayer, builder, kind)
    elif isinstance(kind, DecayingSum):
        build_decaying_sum(sublayer, builder, kind)
    elif isinstance(kind, ShortConvolution):
        build_short_convolution(sublayer, builder, kind)
    elif isinstance(kind, GatedDeltaNet):
        build_delta_net(sublayer, builder, kind)
    elif isinstance(kind, Mamba2):
        build_mamba2(sublayer, builder, kind)
    elif isinstance(kind, Mlp):
        build_mlp(sublayer, builder, kind)
    elif isinstance(kind, Experts):
        build_experts(sublayer, builder, kind)
    elif isinstance(kind, PerLayerInput):
        build_per_layer_input(sublayer, builder, kind)
    else:
        raise TypeError(f"no module of native/layers runs {type(kind).__name__}")
    if kind.post_norm:
        sublayer.residual_norm, sublayer.input_norm = sublayer.input_norm, sublayer.residual_norm


cdef void build_workspace(Workspace *workspace, Builder builder, object architecture, const Tiles *tiles,
                          str kv_precision, int slice_tokens) except *:
    builder.workspace = workspace
    workspace.tiles = workspace.multiplier.tiles = tiles
    workspace.kv_pool = <KvPool *>builder.arena.zeros(1, sizeof(KvPool))
    workspace.kv_pool[0] = describe_pool(architecture, kv_precision)
    workspace.states.pool = workspace.kv_pool
    builder.cache_places = place_caches(architecture, workspace.kv_pool.format)
    if architecture.is_encoder:  # rows cost nothing until a sequence is long enough to touch them
        slice_tokens = max(slice_tokens, architecture.max_context)
    if architecture.sees_whole_pictures:
        slice_tokens = max(slice_tokens, MAX_TWO_WAY_TOKENS)
    workspace.slice_tokens = slice_tokens
    workspace.hidden_size = architecture.hidden_size
    workspace.centre = architecture.norm == "layer"
    workspace.norm_eps = architecture.norm_eps
    workspace.stride = round_up(workspace.hidden_size, UNIT) + ROW_GAP
    workspace.normed = builder.rows("normed", workspace.stride)
    workspace.residual = builder.rows("residual", workspace.stride)
    workspace.output = builder.rows("output", workspace.stride)
    builder.reserve_scratch(2 * workspace.stride)  # a residual, and what is added to it


cdef void build_head(Network *network, Builder builder, object architecture, int usable) except *:
    cdef int vocab_size = architecture.vocab_size
    network.final_norm = builder.norm("final_norm")
    network.logit_scale = architecture.logit_scale
    network.logit_cap = architecture.logit_cap or 0
    network.head = network.embedding if architecture.tied_head else builder.matrix("head")
    if architecture.has_head and architecture.embedding_size:
        network.final = builder.normed("narrowing")
        network.head_input = builder.inputs("narrow", architecture.head.part, network.widening_input.stride)
    elif architecture.has_head:
        network.final = network.head_input = builder.normed(architecture.head.part)
    network.vocabulary.tiles = network.workspace.tiles
    network.vocabulary.size = vocab_size
    network.vocabulary.usable = min(usable, vocab_size)
    network.vocabulary.padded = round_up(vocab_size, UNIT)
    network.logits_stride = network.vocabulary.padded + ROW_GAP
    network.logits = <float *>builder.arena.zeros(LOGIT_ROWS * network.logits_stride, sizeof(float))


cdef void build_scratch(Network *network, Arena arena, int threads) except *:
    """Gives each thread its own rows. This is all that depends on the number of threads."""
    cdef Workspace *workspace = &network.workspace
    workspace.multiplier.scratch_stride = UNIT * workspace.widest + PRODUCTS_FLOATS
    workspace.multiplier.scratch = <float *>arena.zeros(threads * workspace.multiplier.scratch_stride,
                                                        sizeof(float))
    workspace.scratch = <float *>arena.zeros(threads * workspace.scratch_stride, sizeof(float))
    cdef int thread, groups = workspace.widest // GROUP
    cdef Inputs *own = <Inputs *>arena.zeros(threads, sizeof(Inputs))
    for thread in range(threads):
        own[thread].floats = <float *>arena.zeros(workspace.widest, sizeof(float))
        own[thread].transformed = <char *>arena.zeros(1 + SPARE_TOKENS, token_bytes(groups, False))
    workspace.multiplier.own = own
    prepare_scratch(&network.vocabulary, arena, LOGIT_ROWS, threads)
