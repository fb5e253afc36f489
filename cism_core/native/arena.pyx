"""Owns the memory that C structs point into."""

from cpython.buffer cimport PyBUF_C_CONTIGUOUS, PyBUF_WRITABLE, PyBuffer_Release, PyObject_GetBuffer
from cpython.memoryview cimport PyMemoryView_GET_BUFFER
from libc.stdlib cimport calloc, free


cdef extern from "cpu.h":
    void cism_forbid(void *address, size_t size)


cdef class Allocation:
    cdef void *address

    def __dealloc__(self):
        free(self.address)


cdef class Arena:
    """Whatever an arena hands out stays valid for as long as the arena lives."""

    def __cinit__(self):
        self.kept = []

    cdef void *zeros(self, size_t count, size_t item_size) except NULL:
        """Zeroed memory that starts on a cache line. Large blocks cost nothing until they are touched."""
        cdef Allocation allocation = Allocation()
        allocation.address = calloc(count * item_size + 64, 1)
        if allocation.address == NULL:
            raise MemoryError
        self.kept.append(allocation)
        cdef size_t before = -<size_t>allocation.address % 64
        cism_forbid(allocation.address, before)
        cism_forbid(<char *>allocation.address + before + count * item_size, 64 - before)
        return <char *>allocation.address + before

    cdef void *borrow(self, object buffer, str kind, size_t count, bint writable=False) except NULL:
        """The address of a contiguous buffer of at least `count` items of a `struct` format."""
        cdef Py_buffer check
        PyObject_GetBuffer(buffer, &check, PyBUF_C_CONTIGUOUS | (PyBUF_WRITABLE if writable else 0))
        PyBuffer_Release(&check)
        view = memoryview(buffer)  # while it lives, the buffer cannot be resized or unmapped
        if view.format != kind or view.nbytes < count * view.itemsize:
            raise ValueError(f"expected a buffer of at least {count} items of type {kind!r}")
        self.kept.append(view)
        return PyMemoryView_GET_BUFFER(view).buf
