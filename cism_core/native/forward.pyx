"""The one forward pass, from token ids to chosen tokens, for one slice of a step."""

from libc.string cimport memcpy
from openmp cimport omp_get_wtime

from cism_core.native.kernels cimport count_of, soft_cap
from cism_core.native.layers.per_layer_input cimport embed_per_layer
from cism_core.native.matmul cimport Feed, Inputs, multiply, read_row
from cism_core.native.network cimport LOGIT_ROWS
from cism_core.native.paged_attention cimport Token
from cism_core.native.sampler cimport PART, part_size, scan_part
from cism_core.native.team cimport Worker, parallel_for, run_team
from cism_core.native.workspace cimport (
    HEAD, NORM, SAMPLE, STORE, WHOLE, Frame, Pass, Sublayer, Workspace, apply_norm, defers_rows, end_stage,
    feed_rows, rescale, scratch_of,
)


cdef struct Place:  # where one thread is in the pass
    const Slice *piece
    const Network *network
    const Frame *frame
    float *residual  # the first token's row, or NULL until the tokens are embedded
    float *updated  # where that row is once `finished` has been added
    const Sublayer *finished  # the last that ran, whose output has yet to be added; or NULL
    const Sublayer *starting  # or NULL before the first
    Selection *selections  # those whose logits are being computed


cdef int run_slice(Slice *piece, int threads) except -1 nogil:
    cdef const Network *net = piece.network
    cdef const Sublayer *sublayer
    cdef int index
    choose_kept_rows(piece)
    for index in range(net.sublayer_count):
        sublayer = net.sublayers + index
        if sublayer.plan == NULL:
            continue
        if index < net.kv_depth:
            sublayer.plan(sublayer, piece.tokens, piece.count, threads)
        else:
            sublayer.plan(sublayer, net.kept_tokens, piece.kept, threads)
    return run_team(threads, forward, piece)


cdef int replay_slice(Slice *piece, int threads) except -1 nogil:
    """Takes only the recurrent states through `piece.count` tokens, which an earlier slice has logged."""
    return run_team(threads, replay, piece)


cdef void replay(void *context, Worker *worker) noexcept nogil:
    cdef const Network *net = (<Slice *>context).network
    cdef Frame frame = Frame(worker, &net.workspace, NULL, (<Slice *>context).count, False, 0, NULL, WHOLE)
    cdef int index
    for index in range(net.sublayer_count):
        if net.sublayers[index].replay != NULL:
            net.sublayers[index].replay(net.sublayers + index, &frame)


cdef int store_memory(Slice *piece, int threads) except -1 nogil:
    """Stores the keys and values that each layer's cross-attention makes of these tokens' rows."""
    return run_team(threads, project_memory, piece)


cdef void project_memory(void *context, Worker *worker) noexcept nogil:
    cdef const Slice *piece = <Slice *>context
    cdef const Network *net = piece.network
    cdef Feed feed
    cdef Frame frame = Frame(worker, &net.workspace, piece.tokens, piece.count, False, omp_get_wtime(), &feed,
                             STORE)
    cdef Place place = Place(piece, net, &frame, NULL, NULL, NULL, NULL, NULL)
    cdef int index
    for index in range(net.sublayer_count):
        if net.sublayers[index].memory.floats != NULL:
            feed = feed_residual(&place, &net.sublayers[index].memory)
            net.sublayers[index].run(net.sublayers + index, &frame)


cdef int run_alone(Slice *piece, int threads) except -1 nogil:
    """Takes the tokens' rows through `piece.first_sublayer`, and adds its output to them in place."""
    cdef const Sublayer *sublayer = piece.network.sublayers + piece.first_sublayer
    if sublayer.plan != NULL:
        sublayer.plan(sublayer, piece.tokens, piece.count, threads)
    return run_team(threads, forward_alone, piece)


cdef void forward_alone(void *context, Worker *worker) noexcept nogil:
    cdef const Slice *piece = <Slice *>context
    cdef const Network *net = piece.network
    cdef Feed feed
    cdef Frame frame = Frame(worker, &net.workspace, piece.tokens, piece.count, True, omp_get_wtime(), &feed,
                             <Pass>piece.attention_pass)
    cdef Place place = Place(piece, net, &frame, NULL, NULL, NULL, NULL, NULL)
    place.starting = net.sublayers + piece.first_sublayer
    feed = feed_residual(&place, &place.starting.normed)
    end_stage(&frame, NORM)
    place.starting.run(place.starting, &frame)
    if frame.attention_pass != STORE:
        place.residual, place.finished = place.updated, place.starting
        parallel_for(worker, piece.count, write_back, &place)


cdef void write_back(void *context, int token, int thread) noexcept nogil:
    cdef const Place *place = <Place *>context
    cdef const Workspace *workspace = &place.network.workspace
    cdef float *residual = place.residual + token * workspace.stride
    update_residual(place, token, thread, residual)
    memcpy(<float *>place.frame.tokens[token].row, residual, workspace.hidden_size * sizeof(float))


cdef void choose_kept_rows(Slice *piece) noexcept nogil:
    """Only readouts see what the last sublayers write, so other tokens skip those, except to calibrate."""
    cdef Selection *selections = piece.selections
    cdef Token *kept_tokens = piece.network.kept_tokens
    cdef int i
    if piece.network.workspace.recordings != NULL:
        piece.kept = piece.count
        memcpy(kept_tokens, piece.tokens, piece.count * sizeof(Token))
        for i in range(piece.selection_count):
            selections[i].row = selections[i].token_index - piece.first_index
        return
    piece.kept = 0
    for i in range(piece.selection_count):
        if i == 0 or selections[i].token_index != selections[i - 1].token_index:
            kept_tokens[piece.kept] = piece.tokens[selections[i].token_index - piece.first_index]
            piece.kept += 1
        selections[i].row = piece.kept - 1


cdef void forward(void *context, Worker *worker) noexcept nogil:
    """What every thread of the team runs."""
    cdef const Slice *piece = <Slice *>context
    cdef const Network *net = piece.network
    cdef const Workspace *workspace = &net.workspace
    cdef Feed feed
    cdef Frame frame = Frame(
        worker, workspace, piece.tokens, piece.count, True, omp_get_wtime(), &feed, WHOLE
    )
    cdef Place place = Place(piece, net, &frame, NULL, NULL, NULL, NULL, NULL)
    cdef int index, rows

    if piece.first_sublayer:
        place.residual, place.finished = workspace.residual, net.sublayers + piece.first_sublayer - 1
    else:
        project_embeddings(&frame, &place)

    for index in range(piece.first_sublayer, piece.end_sublayer):
        if index == net.kv_depth and piece.kept < piece.count:
            if not piece.kept:
                return
            parallel_for(worker, 1, gather_kept_rows, &place)
            frame.tokens, frame.count = net.kept_tokens, piece.kept
        frame.needs_output = piece.kept or index < net.kv_depth - 1
        place.starting = net.sublayers + index
        feed = feed_residual(&place, &place.starting.normed)
        end_stage(&frame, NORM)
        place.starting.run(place.starting, &frame)
        place.residual, place.finished = place.updated, place.starting
    if piece.end_sublayer < net.sublayer_count:
        return

    for index in range(count_of(piece.selection_count, LOGIT_ROWS)):
        rows = min(LOGIT_ROWS, piece.selection_count - index * LOGIT_ROWS)
        place.selections = piece.selections + index * LOGIT_ROWS
        if not wants_logits(place.selections, rows):
            parallel_for(worker, rows, read_hidden, &place)
            continue
        feed = feed_rows(&frame, &net.final, rows, norm_for_head, &place)
        if net.narrowing.units:
            multiply(worker, &net.narrowing, 1, &feed, net.head_input.floats, net.head_input.stride)
            feed = feed_rows(&frame, &net.head_input, rows, NULL, NULL)
        multiply(worker, &net.head, 1, &feed, net.logits, net.logits_stride)
        end_stage(&frame, HEAD)
        parallel_for(worker, rows * net.vocabulary.part_count, sample_part, &place)
        end_stage(&frame, SAMPLE)


cdef void project_embeddings(Frame *frame, Place *place) noexcept nogil:
    """The stages that some models have before the first sublayer."""
    cdef const Network *net = place.network
    cdef Feed feed
    if net.widening.units:
        feed = feed_rows(frame, &net.widening_input, frame.count, embed_narrow, place)
        place.residual = net.workspace.residual
        multiply(frame.worker, &net.widening, 1, &feed, place.residual, net.workspace.stride)
    if net.per_layer != NULL:
        feed = feed_residual(place, &net.per_layer.embedded)
        embed_per_layer(net.per_layer, frame, &feed, place.piece.table_rows)
        place.residual = place.updated


cdef Feed feed_residual(Place *place, const Inputs *inputs) noexcept nogil:
    """Brings the residual up to date, and feeds it to what is starting.

    Other threads read a single token's residual while one updates it, so it alternates between two rows.
    """
    cdef const Workspace *workspace = &place.network.workspace
    place.updated = workspace.residual
    if defers_rows(place.frame, place.frame.count) and place.residual == workspace.residual:
        place.updated += workspace.stride
    return feed_rows(place.frame, inputs, place.frame.count, norm_for_sublayer, place)


cdef inline bint wants_logits(const Selection *selections, int count) noexcept nogil:
    cdef int i
    for i in range(count):
        if selections[i].hidden_out == NULL:
            return True
    return False


cdef void embed(const Network *net, const Token *token, float *spare, float *residual) noexcept nogil:
    """Starts a token's residual."""
    cdef const Workspace *workspace = &net.workspace
    if token.row != NULL:
        memcpy(residual, token.row, workspace.hidden_size * sizeof(float))
        return
    read_row(workspace.tiles, &net.embedding, token.id, residual)
    rescale(residual, net.embedding_scale, workspace.hidden_size)
    if net.type_embedding.units:
        read_row(workspace.tiles, &net.type_embedding, token.type, spare)
        workspace.tiles.add_scaled(residual, spare, 1, workspace.hidden_size)
    if net.position_embedding.units:
        read_row(workspace.tiles, &net.position_embedding, net.first_position + token.position, spare)
        workspace.tiles.add_scaled(residual, spare, 1, workspace.hidden_size)


cdef void embed_narrow(void *context, int token, int _thread, float *row, bint _shared) noexcept nogil:
    cdef const Place *place = <Place *>context
    read_row(place.network.workspace.tiles, &place.network.embedding, place.frame.tokens[token].id, row)


cdef void gather_kept_rows(void *context, int _task, int _thread) noexcept nogil:
    """Moves all that is held of each token that has a readout to its row, which is never later."""
    cdef const Slice *piece = (<Place *>context).piece
    cdef const Network *net = piece.network
    cdef int i, row, token
    for i in range(piece.selection_count):
        row, token = piece.selections[i].row, piece.selections[i].token_index - piece.first_index
        if row == token:
            continue
        copy_row(net.workspace.residual, net.workspace.stride, token, row)
        copy_row(net.workspace.output, net.workspace.stride, token, row)
        if net.per_layer != NULL:
            copy_row(net.per_layer.inputs, net.per_layer.stride, token, row)


cdef inline void copy_row(float *rows, size_t stride, int source, int target) noexcept nogil:
    memcpy(rows + target * stride, rows + source * stride, stride * sizeof(float))


cdef void update_residual(const Place *place, int token, int thread, float *out) noexcept nogil:
    """Writes a token's residual to `out`, with the output of the last sublayer added if one has run."""
    cdef const Workspace *workspace = &place.network.workspace
    cdef const float *output = workspace.output + token * workspace.stride
    cdef float *spare = scratch_of(workspace, thread) + workspace.stride
    if place.residual == NULL:
        embed(place.network, place.frame.tokens + token, spare, out)
    elif out != place.residual + token * workspace.stride:
        memcpy(out, place.residual + token * workspace.stride, workspace.stride * sizeof(float))
    if place.finished == NULL:
        return
    if place.finished.output_norm.weight != NULL:
        apply_norm(workspace, &place.finished.output_norm, output, workspace.hidden_size, spare)
        output = spare
    workspace.tiles.add_scaled(out, output, place.network.residual_scale, workspace.hidden_size)
    apply_norm(workspace, &place.finished.residual_norm, out, workspace.hidden_size, out)
    if place.finished.residual_scale != NULL:
        rescale(out, place.finished.residual_scale[0], workspace.hidden_size)
    if place.finished.added_row and place.frame.tokens[token].row != NULL:
        output = place.frame.tokens[token].row + place.finished.added_row * workspace.hidden_size
        workspace.tiles.add_scaled(out, output, 1, workspace.hidden_size)


cdef void norm_for_sublayer(void *context, int token, int thread, float *row, bint shared) noexcept nogil:
    cdef const Place *place = <Place *>context
    cdef const Workspace *workspace = &place.network.workspace
    cdef const Sublayer *starting = place.starting
    cdef float *residual = scratch_of(workspace, thread)
    if shared:
        residual = place.updated + token * workspace.stride
    update_residual(place, token, thread, residual)
    if starting == NULL or starting.input_norm.weight == NULL:
        memcpy(row, residual, workspace.hidden_size * sizeof(float))
    if starting == NULL:
        return
    apply_norm(workspace, &starting.input_norm, residual, workspace.hidden_size, row)
    if starting.norm_replaces_residual:
        memcpy(residual, row, workspace.hidden_size * sizeof(float))
    if shared and starting.start_token != NULL:
        starting.start_token(starting, place.frame, token)


cdef void norm_for_head(void *context, int index, int thread, float *row, bint shared) noexcept nogil:
    """Also runs for a hidden state, whose row the head may multiply with the others."""
    cdef const Place *place = <Place *>context
    cdef const Workspace *workspace = &place.network.workspace
    cdef const Selection *selection = place.selections + index
    cdef float *residual = scratch_of(workspace, thread)
    update_residual(place, selection.row, thread, residual)
    apply_norm(workspace, &place.network.final_norm, residual, workspace.hidden_size, row)
    if shared and selection.hidden_out != NULL:
        memcpy(selection.hidden_out, row, workspace.hidden_size * sizeof(float))
    rescale(row, place.network.logit_scale, workspace.hidden_size)


cdef void read_hidden(void *context, int index, int thread) noexcept nogil:
    cdef const Workspace *workspace = &(<Place *>context).network.workspace
    norm_for_head(context, index, thread, workspace.normed + index * workspace.stride, True)


cdef void sample_part(void *context, int task, int thread) noexcept nogil:
    cdef const Network *net = (<Place *>context).network
    cdef int row = task // net.vocabulary.part_count, part = task % net.vocabulary.part_count
    cdef Selection *selection = (<Place *>context).selections + row
    cdef float *logits = net.logits + row * net.logits_stride
    if selection.hidden_out != NULL:
        return
    if net.logit_cap:
        soft_cap(net.workspace.tiles, net.logit_cap, logits + part * PART, part_size(&net.vocabulary, part),
                 net.vocabulary.weights + <size_t>thread * net.vocabulary.padded)
    scan_part(&net.vocabulary, row, part, thread, logits, selection)
