from cism_core.native.arena cimport Arena
from cism_core.native.kernels cimport Tiles
from cism_core.native.team cimport Worker


cdef struct Token:
    int id
    int position
    const int *block_table


cdef struct Tile:
    int first_token  # in the slice
    int first_row  # rows are (token, head of the group), counted from `first_token`
    int rows
    int first_span  # of all the tiles' spans, laid end to end


cdef struct Attention:
    const Tiles *tiles
    int kv_heads
    int group  # query heads for each KV head
    int head_size
    int width  # head_size, padded to 16
    int max_tokens
    # The pool is (block, layer, KV head) of keys (width, 16) and then values (16, width).
    char *pool
    bint half
    size_t block_stride
    size_t keys_bytes
    float *queries  # (kv_heads, max_tokens, group, width)
    float *pieces  # (PIECES, TILE_ROWS, 16 + width)


cdef struct Schedule:
    const Token *tokens
    const Tile *work
    int tiles
    int spans
    bint split


cdef void prepare_attention(Attention *attention, Arena arena, const Tiles *tiles, object architecture,
                            bint half, int max_tokens) except *
cdef size_t attention_scratch(const Attention *attention) noexcept nogil
cdef Schedule schedule(const Attention *attention, const Token *tokens, int count, int threads,
                       Tile *work) noexcept nogil
cdef float *query_of(const Attention *attention, int token, int head) noexcept nogil
cdef void remember(const Attention *attention, int layer, int kv_head, const Token *token, const float *key,
                   const float *value) noexcept nogil
cdef void attend(Worker *worker, const Attention *attention, const Schedule *plan, int layer, int window,
                 float *scratch, float *out, size_t out_stride) noexcept nogil
