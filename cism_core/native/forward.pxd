from cism_core.native.network cimport Network
from cism_core.native.paged_attention cimport Token
from cism_core.native.sampler cimport Selection


cdef struct Slice:  # up to `Workspace.slice_tokens` tokens of a step
    const Network *network
    const Token *tokens
    int count
    const float *table_rows  # each token's, if the model has a table
    int first_index  # of its first token, in the step
    Selection *selections
    int selection_count
    int first_sublayer  # it runs these, which are all of them unless their weights are loaded in turn
    int end_sublayer
    int kept  # rows that go on past `Network.kv_depth`
    int attention_pass  # for `run_alone`


cdef int run_slice(Slice *piece, int threads) except -1 nogil
cdef int store_memory(Slice *piece, int threads) except -1 nogil
cdef int run_alone(Slice *piece, int threads) except -1 nogil
cdef int replay_slice(Slice *piece, int threads) except -1 nogil
