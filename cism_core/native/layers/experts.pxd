from cism_core.native.builder cimport Builder
from cism_core.native.workspace cimport Sublayer


cdef void build_experts(Sublayer *sublayer, Builder builder, object kind) except *
