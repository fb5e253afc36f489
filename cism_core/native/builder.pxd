from cism_core.native.arena cimport Arena
from cism_core.native.matmul cimport Inputs, Matrix
from cism_core.native.workspace cimport Norm, Workspace


cdef class Builder:
    cdef Arena arena
    cdef Workspace *workspace
    cdef bint quantise  # activations become 8-bit codes
    cdef int layer  # the number of the one that is being built
    cdef str prefix  # of its tensors
    cdef int memory_length  # as in `Architecture`
    cdef bint for_readouts  # the sublayer that is being built runs only for the tokens that have a readout
    cdef bint runs_alone  # each sublayer does, so none may leave its preparations to an earlier one
    cdef list cache_places  # (cache group, offset in a block) of each cache that no layer has taken yet
    cdef list state_places  # those of the strips of each state that no layer has taken yet
    cdef dict declared  # name: TensorSpec
    cdef dict untaken  # name: Packed
    cdef dict readers  # name of an input: the Packed of each matrix that reads it
    cdef dict limits  # name of a matrix: its limits, if it has any
    cdef dict recorded  # name of an input: its id and its width
    cdef dict addresses  # key: shared memory

    cdef object take(self, str name)
    cdef const float *vector(self, str name) except? NULL
    cdef Norm norm(self, str part) except *
    cdef Matrix matrix(self, str part) except *
    cdef void check_all_taken(self) except *
    cdef bint has_shared(self, object key) except -1
    cdef void *shared(self, object key, size_t size) except NULL
    cdef float *rows(self, object key, size_t stride) except NULL
    cdef Inputs inputs(self, str key, str part, size_t stride) except *
    cdef Inputs normed(self, str part) except *
    cdef Inputs input_rows(self, str key, str part, size_t stride, size_t rows) except *
    cdef void reserve_scratch(self, size_t floats) noexcept
