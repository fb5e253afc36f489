"""What the forward pass and every kind of layer share: the buffers, norms, calibrating and profiling."""

from cism_core.native.kernels cimport GROUP
from cism_core.native.matmul cimport prefetch
from cism_core.native.team cimport parallel_for

STAGE_NAMES = (
    "norms", "mixer input", "rotate and store", "attention", "recurrence", "mixer output",
    "routing", "gate, up", "activation", "down", "per-layer inputs", "head", "sampler",
)


cdef struct Observation:
    const Inputs *inputs
    int tokens
    double *squares


cdef void apply_norm(const Workspace *workspace, const Norm *norm, const float *x, int count,
                     float *out) noexcept nogil:
    """Norms `x` into `out`. Leaves `out` as it is if the model has no such norm."""
    if norm.weight != NULL:
        workspace.tiles.normalise(x, count, workspace.centre, workspace.norm_eps, norm.weight, out)
    if norm.bias != NULL:
        add_scaled(out, norm.bias, 1, count)


cdef void prefetch_following(const Frame *frame, const Sublayer *sublayer) noexcept nogil:
    """For a sublayer to call before its last matrix."""
    if sublayer.following != NULL:
        prefetch(frame.worker, sublayer.following.first_matrices, sublayer.following.first_count)


cdef void observe(const Frame *frame, int site, const Inputs *inputs, int tokens) noexcept nogil:
    """While calibrating, adds up the square of each input channel, token by token."""
    cdef const Workspace *workspace = frame.workspace
    cdef Observation observation
    if workspace.squares != NULL:
        observation = Observation(inputs, tokens, workspace.squares + <size_t>site * workspace.widest)
        parallel_for(frame.worker, inputs.groups, observe_group, &observation)


cdef void observe_group(void *context, int group, int _thread) noexcept nogil:
    cdef const Observation *observation = <Observation *>context
    cdef int token, i
    cdef double x
    for token in range(observation.tokens):
        for i in range(group * GROUP, (group + 1) * GROUP):
            x = observation.inputs.floats[token * observation.inputs.stride + i]
            observation.squares[i] += x * x
