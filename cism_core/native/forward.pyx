"""The one forward pass, from token ids to chosen tokens, for one slice of a step."""

from libc.string cimport memcpy
from openmp cimport omp_get_wtime

from cism_core.native.kernels cimport UNIT, count_of
from cism_core.native.matmul cimport Inputs, finish_input, multiply, multiply_unit, read_row
from cism_core.native.network cimport LOGIT_ROWS
from cism_core.native.sampler cimport Candidate, keep_best, select_token
from cism_core.native.team cimport Worker, parallel_for, run_team
from cism_core.native.workspace cimport (
    HEAD, NORM, SAMPLE, Frame, Sublayer, Workspace, add_scaled, apply_norm, end_stage, observe, rescale,
)

cdef enum:
    RESCORED_UNITS = 32  # of a screened head: the units with the best logits are scored again at 8 bits


cdef struct Place:  # where one thread is in the pass
    const Slice *piece
    const Network *network
    const Sublayer *finished  # the last that ran, whose branch has yet to be added; or NULL
    const Sublayer *starting
    Selection *selections  # those whose logits are being computed


cdef int run_slice(Slice *piece, int threads) except -1 nogil:
    cdef const Sublayer *sublayer
    cdef int index
    for index in range(piece.network.sublayer_count):
        sublayer = piece.network.sublayers + index
        if sublayer.plan != NULL:
            sublayer.plan(sublayer, piece.tokens, piece.count, threads)
    choose_kept_rows(piece)
    return run_team(threads, forward, piece)


cdef int replay_slice(Slice *piece, int threads) except -1 nogil:
    """Takes only the recurrent states through `piece.count` tokens, which an earlier slice has logged."""
    return run_team(threads, replay, piece)


cdef void replay(void *context, Worker *worker) noexcept nogil:
    cdef const Network *net = (<Slice *>context).network
    cdef Frame frame = Frame(worker, &net.workspace, NULL, (<Slice *>context).count, False, 0)
    cdef int index
    for index in range(net.sublayer_count):
        if net.sublayers[index].replay != NULL:
            net.sublayers[index].replay(net.sublayers + index, &frame)


cdef void choose_kept_rows(Slice *piece) noexcept nogil:
    """Only readouts see what the last layer writes, so the other tokens skip it, except while calibrating."""
    cdef bint keeps_all = piece.network.workspace.squares != NULL
    cdef Selection *selections = piece.selections
    cdef int i
    piece.kept = piece.count if keeps_all else 0
    for i in range(piece.selection_count):
        if keeps_all:
            selections[i].row = selections[i].token_index - piece.first_index
            continue
        if i == 0 or selections[i].token_index != selections[i - 1].token_index:
            piece.kept += 1
        selections[i].row = piece.kept - 1


cdef void forward(void *context, Worker *worker) noexcept nogil:
    """What every thread of the team runs."""
    cdef const Slice *piece = <Slice *>context
    cdef const Network *net = piece.network
    cdef const Workspace *workspace = &net.workspace
    cdef Frame frame = Frame(worker, workspace, piece.tokens, piece.count, True, omp_get_wtime())
    cdef Place place = Place(piece, net, NULL, NULL, NULL)
    cdef int index, rows, last = net.sublayer_count - 1

    if net.widening.units:
        parallel_for(worker, frame.count, embed_narrow, &place)
        multiply(worker, &workspace.multiplier, &net.widening, 1, &net.narrow, frame.count, workspace.stream,
                 workspace.stride)
    else:
        parallel_for(worker, frame.count, embed, &place)

    for index in range(net.sublayer_count):
        if index == last and piece.kept < piece.count:
            if not piece.kept:
                return
            parallel_for(worker, 1, gather_kept_rows, &place)
            frame.tokens, frame.count = NULL, piece.kept  # a feed-forward takes each row alone
        frame.needs_branch = piece.kept or index < last - 1
        place.starting = net.sublayers + index
        parallel_for(worker, frame.count, add_branch_and_norm, &place)
        observe(&frame, place.starting.input_site, &workspace.normed, frame.count)
        end_stage(&frame, NORM)
        place.starting.run(place.starting, &frame)
        place.finished = place.starting
    parallel_for(worker, frame.count, add_branch, &place)

    for index in range(count_of(piece.selection_count, LOGIT_ROWS)):
        rows = min(LOGIT_ROWS, piece.selection_count - index * LOGIT_ROWS)
        place.selections = piece.selections + index * LOGIT_ROWS
        parallel_for(worker, rows, norm_for_head, &place)
        if not wants_logits(place.selections, rows):
            continue
        if net.narrowing.units:
            multiply(worker, &workspace.multiplier, &net.narrowing, 1, &workspace.normed, rows,
                     net.narrow.floats, net.narrow.stride)
            parallel_for(worker, rows, finish_narrow, &place)
        observe(&frame, net.head_site, head_input(net), rows)
        multiply(worker, &workspace.multiplier, &net.screen if net.screen.units else &net.head, 1,
                 head_input(net), rows, net.logits, net.logits_stride)
        end_stage(&frame, HEAD)
        parallel_for(worker, rows, sample_row, &place)
        end_stage(&frame, SAMPLE)


cdef inline const Inputs *head_input(const Network *net) noexcept nogil:
    return &net.narrow if net.narrowing.units else &net.workspace.normed


cdef inline bint wants_logits(const Selection *selections, int count) noexcept nogil:
    cdef int i
    for i in range(count):
        if selections[i].hidden_out == NULL:
            return True
    return False


cdef void embed(void *context, int index, int _thread) noexcept nogil:
    """Starts a token's stream."""
    cdef const Network *net = (<Place *>context).network
    cdef const Workspace *workspace = &net.workspace
    cdef const Token *token = (<Place *>context).piece.tokens + index
    cdef float *stream = workspace.stream + index * workspace.stride
    cdef float *branch = workspace.branch + index * workspace.stride
    read_row(&net.embedding, token.id, stream)
    rescale(stream, net.embedding_scale, workspace.hidden_size)
    if net.type_embedding.units:
        read_row(&net.type_embedding, token.type, branch)
        add_scaled(stream, branch, 1, workspace.hidden_size)
    if net.position_embedding.units:
        read_row(&net.position_embedding, net.first_position + token.position, branch)
        add_scaled(stream, branch, 1, workspace.hidden_size)


cdef void embed_narrow(void *context, int row, int thread) noexcept nogil:
    cdef const Place *place = <Place *>context
    cdef const Inputs *narrow = &place.network.narrow
    read_row(&place.network.embedding, place.piece.tokens[row].id, narrow.floats + row * narrow.stride)
    finish_narrow(context, row, thread)


cdef void finish_narrow(void *context, int row, int _thread) noexcept nogil:
    cdef const Network *net = (<Place *>context).network
    finish_input(net.workspace.tiles, &net.narrow, row)


cdef void gather_kept_rows(void *context, int _task, int _thread) noexcept nogil:
    """Moves the stream and the branch of each token that has a readout to its row, which is never later."""
    cdef const Slice *piece = (<Place *>context).piece
    cdef const Workspace *workspace = &piece.network.workspace
    cdef size_t row, token, size = workspace.stride * sizeof(float)
    cdef int i
    for i in range(piece.selection_count):
        row = piece.selections[i].row * workspace.stride
        token = (piece.selections[i].token_index - piece.first_index) * workspace.stride
        if row != token:
            memcpy(workspace.stream + row, workspace.stream + token, size)
            memcpy(workspace.branch + row, workspace.branch + token, size)


cdef void add_branch(void *context, int token, int _thread) noexcept nogil:
    """Adds what the last sublayer wrote, if one has run, to the stream."""
    cdef const Place *place = <Place *>context
    cdef const Workspace *workspace = &place.network.workspace
    cdef float *stream = workspace.stream + token * workspace.stride
    cdef float *branch = workspace.branch + token * workspace.stride
    if place.finished != NULL:
        apply_norm(workspace, &place.finished.branch_norm, branch, workspace.hidden_size, branch)
        add_scaled(stream, branch, place.network.residual_scale, workspace.hidden_size)
        apply_norm(workspace, &place.finished.stream_norm, stream, workspace.hidden_size, stream)


cdef void add_branch_and_norm(void *context, int token, int thread) noexcept nogil:
    cdef const Place *place = <Place *>context
    cdef const Workspace *workspace = &place.network.workspace
    cdef size_t row = token * workspace.stride
    add_branch(context, token, thread)
    if place.starting.input_norm.weight == NULL:
        memcpy(workspace.normed.floats + row, workspace.stream + row, workspace.hidden_size * sizeof(float))
    apply_norm(workspace, &place.starting.input_norm, workspace.stream + row, workspace.hidden_size,
               workspace.normed.floats + row)
    if place.starting.norm_stays:
        memcpy(workspace.stream + row, workspace.normed.floats + row, workspace.hidden_size * sizeof(float))
    finish_input(workspace.tiles, &workspace.normed, token)


cdef void norm_for_head(void *context, int row, int _thread) noexcept nogil:
    cdef const Place *place = <Place *>context
    cdef const Workspace *workspace = &place.network.workspace
    cdef const float *stream = workspace.stream + place.selections[row].row * workspace.stride
    cdef float *out = workspace.normed.floats + row * workspace.stride
    apply_norm(workspace, &place.network.final_norm, stream, workspace.hidden_size, out)
    if place.selections[row].hidden_out != NULL:
        memcpy(place.selections[row].hidden_out, out, workspace.hidden_size * sizeof(float))
    rescale(out, place.network.logit_scale, workspace.hidden_size)
    finish_input(workspace.tiles, &workspace.normed, row)


cdef void sample_row(void *context, int row, int thread) noexcept nogil:
    cdef const Network *net = (<Place *>context).network
    cdef float *logits = net.logits + row * net.logits_stride
    if (<Place *>context).selections[row].hidden_out != NULL:
        return
    if net.screen.units:
        rescore(net, row, thread, logits)
    select_token(&net.vocabulary, thread, logits, (<Place *>context).selections + row)


cdef void rescore(const Network *net, int row, int thread, float *logits) noexcept nogil:
    """Scores the best of a screened row again at 8 bits. Which they are depends on this row alone."""
    cdef const Workspace *workspace = &net.workspace
    cdef Candidate *units = net.vocabulary.candidates + <size_t>thread * net.vocabulary.padded
    cdef int i, count = net.head.units
    for i in range(count):
        units[i] = Candidate(workspace.tiles.maximum(logits + i * UNIT, UNIT), 1, i)
    count = keep_best(units, count, RESCORED_UNITS)
    for i in range(count):
        multiply_unit(&workspace.multiplier, thread, &net.head, units[i].id, head_input(net), row, 1,
                      logits + units[i].id * UNIT, 0)
