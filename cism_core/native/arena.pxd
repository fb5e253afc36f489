cdef class Arena:
    cdef list kept

    cdef void *zeros(self, size_t count, size_t item_size) except NULL
    cdef void *borrow(self, object buffer, str kind, size_t count, bint writable=*) except NULL
