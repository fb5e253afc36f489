from cism_core.native.arena cimport Arena
from cism_core.native.paged_attention cimport KvPool


cdef struct Stretch:  # tokens of one sequence that take its state from one place to the next
    int first  # its first token, in the step or in the slice
    int count  # if 0, the state is only copied
    const int *source  # the blocks of a state, or NULL at the start of a sequence
    const int *target  # or NULL for drafts, whose state is dropped
    bint continues  # the one before it is of the same sequence
    int log_row  # of its first token, if its tokens are logged or are read from the log


cdef struct StateWork:  # what the recurrent layers do with a slice
    const KvPool *pool
    Stretch *stretches
    int *starts  # (sequences + 1,): each sequence's first stretch
    int sequences
    bint has_drafts
    float *log  # (drafts, log_stride): all that a draft token's effect on the states depends on
    size_t log_stride


cdef class States:
    cdef StateWork work
    cdef readonly list places
    cdef Arena arena
    cdef object log
    cdef dict drafts
    cdef int blocks, pool_blocks
    cdef size_t block_bytes
    cdef size_t *filled
    cdef Stretch *pending
    cdef Stretch *end

    cdef void read_chunks(self, Arena arena, object chunks) except *
    cdef int read_kept_drafts(self, Arena arena, object kept) except -1
    cdef void make_room(self, Arena arena, size_t stretches) except *
    cdef void add_saves(self, Arena arena, object saves, const int *source, int start, int end, int first,
                        int log_row) except *
    cdef const int *read_blocks(self, Arena arena, object blocks) except NULL
    cdef int take_slice(self, int first, int most) noexcept nogil
    cdef void clear_gaps(self, const Stretch *stretch) noexcept nogil
