from openmp cimport omp_get_wtime

from cism_core.native.kernels cimport Tiles
from cism_core.native.matmul cimport Feed, Inputs, Matrix, Multiplier, RowMaker
from cism_core.native.paged_attention cimport KvPool, Token
from cism_core.native.states cimport StateWork
from cism_core.native.team cimport Worker, name_stages

cdef enum:
    SLICE_TOKENS = 512  # a step usually runs in slices of this many tokens, which bounds the buffers
    # Floats after each row, which keep a tile's rows from falling in one cache set when a width is a
    # power of two.
    ROW_GAP = 16

cdef enum Stage:  # what a profile tells apart, in the order of STAGE_NAMES
    NORM, QKV, ROTATE, ATTEND, RECUR, OUTPUT, ROUTE, GATE_UP, ACTIVATE, DOWN, PER_LAYER, HEAD, SAMPLE, STAGES


cdef enum Pass:  # an encoder's attention can take a long input in pieces: first to store, and then to attend
    STORE = 1
    ATTEND_ONLY = 2
    WHOLE = 3


cdef struct Norm:
    const float *weight  # NULL if the model has no such norm
    const float *bias  # or NULL


cdef struct Recording:  # the rows that one input has had
    bint is_wanted
    float *rows  # (count, whole groups), from malloc
    int count  # -1 if there was no memory for them


cdef struct Workspace:  # what all the layers share
    const Tiles *tiles
    Multiplier multiplier
    KvPool *kv_pool
    StateWork *states
    int slice_tokens  # the most in a slice, which is more than usual for an encoder's longest sequence
    int hidden_size
    bint centre  # LayerNorm, not RMSNorm
    float norm_eps

    # Each (slice_tokens, stride)
    float *residual  # the residual stream
    float *normed  # the residual, normed: what a sublayer reads
    float *output  # what a sublayer writes, to be added to the residual
    size_t stride

    float *scratch  # (threads, scratch_stride): nothing in it outlasts a task
    size_t scratch_stride
    int widest  # the most inputs that any matrix has, padded to whole groups
    Recording *recordings  # by `Inputs.id`, while calibrating
    int recorded_tokens  # the layers record only so many of a slice
    double *seconds  # (STAGES,) while profiling


cdef struct Frame:  # one thread's view of a slice
    Worker *worker
    const Workspace *workspace
    const Token *tokens
    int count
    bint needs_output  # if not, a mixer may stop once it has stored what later tokens will read
    double clock  # when the last stage ended, while profiling
    Feed *normed  # what the running sublayer reads
    Pass attention_pass


cdef struct RowPart:  # some of the pieces of a token's row, such as its heads
    int token
    int first
    int end


cdef struct Sublayer:  # a mixer or a feed-forward, as a module of layers/ builds it
    Norm input_norm  # from the residual to `normed`
    bint norm_replaces_residual  # `normed` replaces the residual
    Norm output_norm
    const float *residual_scale  # multiplies the residual once the output has been added; or NULL
    Norm residual_norm  # of the residual itself, once the output has been added
    int added_row  # which of a picture token's rows is added after it; 0 is none
    Inputs normed  # as its first matrices read it
    Inputs memory  # the same buffer, as the keys and values of cross-attention read it; or empty
    const Matrix *first_matrices  # those that read `normed`, which the sublayer before prefetches
    int first_count
    const Sublayer *following  # or NULL
    void *own  # the kind's own struct
    # Called once for each slice, before the team starts; or NULL.
    void (*plan)(const Sublayer *sublayer, const Token *tokens, int count, int threads) noexcept nogil
    # Called once for each token, by the end of the first stage that reads `Frame.normed`; or NULL.
    void (*start_token)(const Sublayer *sublayer, const Frame *frame, int token) noexcept nogil
    # Called by every thread. Its first stage reads `Frame.normed`, and a later one writes `output`.
    void (*run)(const Sublayer *sublayer, Frame *frame) noexcept nogil
    # As `run`, but only advances its states, through tokens that it has logged. NULL if it has no states.
    void (*replay)(const Sublayer *sublayer, Frame *frame) noexcept nogil


cdef void apply_norm(const Workspace *workspace, const Norm *norm, const float *x, int count,
                     float *out) noexcept nogil
cdef void prefetch_following(const Frame *frame, const Sublayer *sublayer) noexcept nogil
cdef Feed feed_rows(const Frame *frame, const Inputs *inputs, int tokens, RowMaker make,
                    void *context) noexcept nogil
cdef void record_rows(const Workspace *workspace, const Inputs *inputs, int first, int count) noexcept nogil


cdef inline bint defers_rows(const Frame *frame, int tokens) noexcept nogil:
    """Whether `feed_rows` leaves the rows to the stage that reads them."""
    return tokens == 1 and frame.workspace.recordings == NULL


cdef inline int row_tasks(const Frame *frame, int pieces) noexcept nogil:
    """The tasks of a stage over rows of independent pieces. The threads divide the row of a single token."""
    return min(pieces, frame.worker.team_size) if frame.count == 1 else frame.count


cdef inline RowPart row_part(const Frame *frame, int pieces, int task) noexcept nogil:
    """What one of the `row_tasks` does."""
    cdef int tasks = row_tasks(frame, pieces)
    if frame.count == 1:
        return RowPart(0, task * pieces // tasks, (task + 1) * pieces // tasks)
    return RowPart(task, 0, pieces)


cdef inline float *scratch_of(const Workspace *workspace, int thread) noexcept nogil:
    return workspace.scratch + thread * workspace.scratch_stride


cdef inline void end_stage(Frame *frame, Stage stage) noexcept nogil:
    """While profiling, charges the time since the last stage ended to `stage`."""
    cdef double now
    if frame.worker.log != NULL:
        name_stages(frame.worker, stage)
    if frame.workspace.seconds != NULL and frame.worker.index == 0:
        now = omp_get_wtime()
        frame.workspace.seconds[<int>stage] += now - frame.clock
        frame.clock = now


cdef inline void rescale(float *x, float scale, int count) noexcept nogil:
    cdef int i
    for i in range(count):
        x[i] *= scale
