"""Hands each layer its tensors and its buffers while a network is built."""

from libc.string cimport memset

from cism_core.native.kernels cimport (
    GROUP, LANES, SPARE_TOKENS, UNIT, Transform, count_of, round_up, token_bytes,
)
from cism_core.native.matmul cimport borrow_matrix, borrow_transform


cdef class Builder:
    """Tensors are found by their part, within the current layer, and checked against their declared shapes.

    A part that the architecture does not declare comes back empty.
    """

    def __cinit__(self, Arena arena, architecture, weights, bint quantise):
        self.arena = arena
        self.quantise = quantise
        self.prefix = ""
        self.declared = architecture.tensors()
        self.untaken = dict(weights)
        self.memory_length = architecture.memory_length
        self.readers = {}
        self.limits = {}
        for name, packed in weights.items():
            spec = self.declared.get(name)
            if spec is not None and spec.input:
                self.readers.setdefault(spec.input, []).append(packed)
        self.recorded = {}
        self.addresses = {}

    cdef object take(self, str name):
        if name not in self.untaken:
            raise ValueError(f"the weights lack {name}")
        return self.untaken.pop(name)

    cdef const float *vector(self, str name) except? NULL:
        if name not in self.declared:
            return NULL
        cdef int size = round_up(self.declared[name].shape[0], UNIT)
        return <float *>self.arena.borrow(self.take(name).data, "B", size * sizeof(float))

    cdef Norm norm(self, str part) except *:
        return Norm(self.vector(self.prefix + part), self.vector(self.prefix + part + ".bias"))

    cdef Matrix matrix(self, str part) except *:
        cdef Matrix matrix
        memset(&matrix, 0, sizeof(Matrix))
        name = self.prefix + part
        if name in self.declared:
            rows, columns = self.declared[name].shape
            matrix = borrow_matrix(self.arena, self.take(name), rows, columns)
            matrix.bias = self.vector(name + ".bias")
            matrix.limits = self.vector(name + "_limits")
            self.limits[name] = <size_t>matrix.limits
            self.workspace.widest = max(self.workspace.widest, round_up(columns, GROUP))
        return matrix

    cdef void check_all_taken(self) except *:
        if self.untaken:
            raise ValueError(f"no layer takes the tensor {min(self.untaken)}")

    cdef bint has_shared(self, object key) except -1:
        return key in self.addresses

    cdef void *shared(self, object key, size_t size) except NULL:
        """Zeroed memory, the same for every layer that gives the same key. The key must imply the size."""
        if key not in self.addresses:
            self.addresses[key] = <size_t>self.arena.zeros(size, 1)
        return <void *><size_t>self.addresses[key]

    cdef float *rows(self, object key, size_t stride) except NULL:
        """A shared buffer of floats: (slice_tokens, stride)."""
        cdef size_t rows = self.workspace.slice_tokens
        return <float *>self.shared((key, stride, rows), rows * stride * sizeof(float))

    cdef Inputs inputs(self, str key, str part, size_t stride) except *:
        """Shared buffers for the input of a matrix, and of all the others that read it."""
        return self.input_rows(key, part, stride, self.workspace.slice_tokens)

    cdef Inputs normed(self, str part) except *:
        """`Workspace.normed`, as the input of a matrix."""
        return self.inputs("normed", part, self.workspace.stride)

    cdef Inputs input_rows(self, str key, str part, size_t stride, size_t rows) except *:
        """As `inputs`, with any number of rows."""
        spec = self.declared[self.prefix + part]
        cdef int size = spec.shape[1], groups = count_of(size, GROUP)
        cdef Inputs inputs = Inputs(
            self.recorded.setdefault(spec.input, (len(self.recorded), size))[0],
            <float *>self.shared((key, stride, rows), rows * stride * sizeof(float)), stride, groups,
            self.quantise, Transform(0, 0, NULL, NULL, NULL), NULL, token_bytes(groups, self.quantise),
            <const float *><size_t>self.limits.get(spec.name, 0),
        )
        for packed in self.readers[spec.input]:
            if packed.format != "fp32" and inputs.transformed == NULL:
                inputs.transform = borrow_transform(self.arena, packed.transform, size)
                inputs.transformed = <char *>self.shared((key, size, rows, "transformed"),
                                                         (rows + SPARE_TOKENS) * inputs.token_stride)
        return inputs

    cdef void reserve_scratch(self, size_t floats) noexcept:
        """Makes each thread's row of `Workspace.scratch` at least this long."""
        self.workspace.scratch_stride = max(self.workspace.scratch_stride, <size_t>round_up(floats, LANES))
