from cism_core.native.network cimport Network
from cism_core.native.paged_attention cimport Token
from cism_core.native.sampler cimport Selection


cdef struct Slice:  # up to `Workspace.slice_tokens` tokens of a step
    const Network *network
    const Token *tokens
    int count
    int first_index  # of its first token, in the step
    Selection *selections
    int selection_count
    int kept  # rows that the last feed-forward computes


cdef int run_slice(Slice *piece, int threads) except -1 nogil
cdef int replay_slice(Slice *piece, int threads) except -1 nogil
