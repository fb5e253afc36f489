from cism_core.native.arena cimport Arena
from cism_core.native.paged_attention cimport Token


cdef struct Pictures:  # how a model treats the positions that a tower fills, as in `Architecture`
    size_t row_size
    bint two_way
    int token


cdef Pictures read_pictures(object architecture) except *
cdef void place_embedded(const Pictures *pictures, Arena arena, object embedded, Token *tokens, int start,
                         int end) except *
