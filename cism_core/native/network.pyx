"""Turns an architecture and its packed weights into the structs and buffers of the forward pass."""

from cism_core.native.attention cimport attention_scratch, prepare_attention
from cism_core.native.kernels cimport (
    CISM_FP32, CISM_GELU_TANH, CISM_INT8, CISM_SILU, GROUP, UNIT, Group, Unit, count_of, round_up,
)
from cism_core.native.matmul cimport borrow_matrix
from cism_core.native.sampler cimport prepare_scratch


cdef class Reader:
    """Finds tensors by name, and checks that each holds as much as the forward pass will read."""

    cdef Arena arena
    cdef object weights

    def __cinit__(self, Arena arena, weights):
        self.arena = arena
        self.weights = weights

    cdef const float *vector(self, str name, int size) except? NULL:
        if name not in self.weights:
            return NULL
        return <float *>self.arena.borrow(self.weights[name].data, "B", round_up(size, UNIT) * sizeof(float))

    cdef Norm norm(self, str name, int size, bint required=False) except *:
        self.require(name, required)
        return Norm(self.vector(name, size), self.vector(name + ".bias", size))

    cdef Matrix matrix(self, str name, int rows, int columns, bint required=True) except *:
        cdef Unit nothing = Unit(CISM_FP32, 0, NULL, NULL, 0)
        cdef Matrix matrix = Matrix(nothing, 0, NULL)
        self.require(name, required)
        if name in self.weights:
            matrix = borrow_matrix(self.arena, self.weights[name], rows, columns)
            matrix.bias = self.vector(name + ".bias", rows)
        return matrix

    cdef void require(self, str name, bint required) except *:
        if required and name not in self.weights:
            raise ValueError(f"the weights lack {name}")


cdef float *rows_of(Arena arena, size_t width) except NULL:
    return <float *>arena.zeros(SLICE_TOKENS * width, sizeof(float))


cdef Inputs inputs_of(Arena arena, int size, size_t stride, bint quantise) except *:
    cdef int groups = count_of(size, GROUP)
    cdef Group *codes = <Group *>arena.zeros(SLICE_TOKENS * groups, sizeof(Group)) if quantise else NULL
    return Inputs(rows_of(arena, stride), stride, groups, codes)


cdef void build_network(Network *network, Arena arena, object architecture, object weights, int usable,
                        const Tiles *tiles, bint quantise, bint half) except *:
    cdef Reader reader = Reader(arena, weights)
    cdef int hidden = architecture.hidden_size, mlp = architecture.mlp_size, vocab = architecture.vocab_size
    cdef int head_size = architecture.head_size
    cdef int queries = architecture.heads * head_size, keys = architecture.kv_heads * head_size
    network.tiles = network.multiplier.tiles = network.vocabulary.tiles = tiles
    network.hidden_size = hidden
    network.heads = architecture.heads
    network.activation = {"silu": CISM_SILU, "gelu_tanh": CISM_GELU_TANH}[architecture.activation]
    network.centre = architecture.norm == "layer"
    network.norm_eps = architecture.norm_eps
    network.attention_scale = architecture.attention_scale
    network.embedding_scale = architecture.embedding_scale
    network.residual_scale = architecture.residual_scale
    network.logit_scale = architecture.logit_scale
    network.vocabulary.size = vocab
    network.vocabulary.usable = min(usable, vocab)
    network.vocabulary.padded = round_up(vocab, UNIT)
    prepare_attention(&network.attention, arena, tiles, architecture, half, SLICE_TOKENS)

    network.embedding = reader.matrix("embedding", vocab, hidden)
    network.position_embedding = reader.matrix("position_embedding", architecture.max_context, hidden, False)
    if {network.embedding.first.format, network.position_embedding.first.format} - {CISM_FP32, CISM_INT8}:
        raise ValueError("embeddings must be fp32 or int8")
    network.head = reader.matrix("head" if "head" in weights else "embedding", vocab, hidden)
    network.screen = reader.matrix("screen", vocab, hidden, False)
    network.final_norm = reader.norm("final_norm", hidden, True)

    ropes = list(dict.fromkeys([entry.rope for entry in architecture.layers if entry.rope is not None]))
    network.rope_count = len(ropes)
    network.ropes = <Rope *>arena.zeros(len(ropes), sizeof(Rope))
    for i, rope in enumerate(ropes):
        network.ropes[i] = build_rope(arena, rope, head_size)

    cdef Layer *layer
    network.layer_count = len(architecture.layers)
    network.layers = <Layer *>arena.zeros(network.layer_count, sizeof(Layer))
    for i, entry in enumerate(architecture.layers):
        layer = &network.layers[i]
        layer.attention_norm = reader.norm(f"{i}.attention_norm", hidden, True)
        layer.qkv[0] = reader.matrix(f"{i}.query", queries, hidden)
        layer.qkv[1] = reader.matrix(f"{i}.key", keys, hidden)
        layer.qkv[2] = reader.matrix(f"{i}.value", keys, hidden)
        layer.query_norm = reader.norm(f"{i}.query_norm", head_size)
        layer.key_norm = reader.norm(f"{i}.key_norm", head_size)
        layer.output = reader.matrix(f"{i}.output", hidden, queries)
        layer.output_norm = reader.norm(f"{i}.output_norm", hidden)
        layer.mlp_norm = reader.norm(f"{i}.mlp_norm", hidden, True)
        layer.gate_up[0] = reader.matrix(f"{i}.gate", mlp, hidden, False)
        layer.gate_up[1 if layer.gate_up[0].units else 0] = reader.matrix(f"{i}.up", mlp, hidden)
        layer.down = reader.matrix(f"{i}.down", hidden, mlp)
        layer.down_norm = reader.norm(f"{i}.down_norm", hidden)
        layer.rope = NULL if entry.rope is None else network.ropes + <int>ropes.index(entry.rope)
        layer.window = entry.window or 0

    # The spare 16 floats keep a tile's rows from falling in one cache set when a width is a power of two.
    network.normed = inputs_of(arena, hidden, round_up(hidden, UNIT) + 16, quantise)
    network.stream = rows_of(arena, network.normed.stride)
    network.branch = rows_of(arena, network.normed.stride)
    network.qkv_stride = round_up(queries, UNIT) + 2 * round_up(keys, UNIT) + 16
    network.qkv = rows_of(arena, network.qkv_stride)
    network.attended = inputs_of(arena, queries, round_up(queries, UNIT) + 16, quantise)
    network.activated = inputs_of(arena, mlp, 2 * round_up(mlp, UNIT) + 16, quantise)
    network.logits = <float *>arena.zeros(LOGIT_ROWS * (network.vocabulary.padded + 16), sizeof(float))
    network.widest = round_up(max(hidden, queries, mlp), GROUP)


cdef Rope build_rope(Arena arena, object rope, int head_size) except *:
    cdef int pairs = len(rope.frequencies)
    if 2 * pairs > head_size:
        raise ValueError("the rotation is wider than a head")
    cdef float *frequencies = <float *>arena.zeros(pairs, sizeof(float))
    for i in range(pairs):
        frequencies[i] = rope.frequencies[i]
    return Rope(pairs, frequencies, rope.magnitude, rows_of(arena, 2 * pairs))


cdef void build_scratch(Network *network, Arena arena, int threads) except *:
    network.multiplier.unpacked_stride = UNIT * network.widest
    network.multiplier.unpacked = <float *>arena.zeros(threads * UNIT * network.widest, sizeof(float))
    network.heads_scratch = <float *>arena.zeros(threads * 2 * network.attention.width, sizeof(float))
    network.attention_scratch = <float *>arena.zeros(threads * attention_scratch(&network.attention),
                                                     sizeof(float))
    prepare_scratch(&network.vocabulary, arena, threads)
