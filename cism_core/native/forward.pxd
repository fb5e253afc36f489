from cism_core.native.team cimport Worker


cdef void forward(void *piece, Worker *worker) noexcept nogil
