from cism_core.native.arena cimport Arena
from cism_core.native.kernels cimport Tiles
from cism_core.native.team cimport Worker


cdef struct Tap:  # as in api/chunks.py
    const int *heads
    int count
    float *out


cdef struct Token:
    int id
    int position
    const int *const *block_tables  # one for each cache group
    int last_visible  # its own position, or the last of an encoder's sequence or of its picture
    int type
    int coordinates[3]  # for a rope with axes
    const float *row  # what a tower gave in place of its embedding; or NULL
    const Tap *tap  # or NULL


cdef enum:
    KV_FP32
    KV_FP16
    KV_INT8


cdef struct KvPool:
    # (block, layer, KV head) of keys (width, 16) and then values (16, width); or as isa/kv_layout.h says
    char *memory
    size_t block_stride
    int format


cdef struct LayerCache:  # where one layer's keys and values are, and how many of them it reads
    int cache_group
    size_t offset  # in a block
    int window  # or 0 for a layer that sees everything
    int ahead  # the most positions that a token sees after its own, up to its `last_visible`
    int first  # no token sees a position before this one, or after the next
    int last
    float score_cap  # or 0
    const float *bias  # (buckets, heads); or NULL
    const int *buckets  # that of offset 0, with those of `reach` offsets either side of it
    int reach


cdef struct Heads:  # some of one token's, each padded with zeros to the attention's width
    const Token *token
    int index  # of the token in the slice
    int first  # KV head
    int count  # of KV heads
    bint has_queries
    bint has_kv  # false in a layer that reads another's keys and values
    float *rows  # the queries of all those, then their keys, and then their values


cdef struct QueryTile:
    int first_token  # in the slice
    int first_row  # rows are (token, head of the group), counted from `first_token`
    int rows
    int first_span  # of all the tiles' spans, laid end to end


cdef struct Schedule:  # a slice's queries, cut into tiles
    const Token *tokens
    QueryTile *work
    int tiles
    int spans
    bint split  # the threads deal out spans, not only tiles


cdef struct PagedAttention:  # serves every layer that has these heads
    const Tiles *tiles
    const KvPool *pool
    int kv_heads
    int group  # query heads for each KV head
    int head_size
    int width  # head_size, padded to 16
    int max_tokens
    size_t head_bytes  # of one head's keys and values, in one block
    float *queries  # (kv_heads, max_tokens, group, width)
    float *pieces  # (PIECES, TILE_ROWS, 16 + width)
    Schedule schedule


cdef KvPool describe_pool(object architecture, str kv_precision) except *
cdef list place_caches(object architecture, int format)
cdef void prepare_attention(PagedAttention *attention, Arena arena, const Tiles *tiles, const KvPool *pool,
                            object kind, int max_tokens) except *
cdef size_t attention_scratch(const PagedAttention *attention) noexcept nogil
cdef void schedule_queries(PagedAttention *attention, const Token *tokens, int count,
                           int threads) noexcept nogil
cdef void store_heads(const PagedAttention *attention, const LayerCache *cache, const Heads *heads,
                      float *scales) noexcept nogil
cdef void attend(Worker *worker, const PagedAttention *attention, const LayerCache *cache,
                 float *scratch, size_t scratch_stride, float *out, size_t out_stride) noexcept nogil
