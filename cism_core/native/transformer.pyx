"""The Python face of the forward pass. Every id and size is checked here, before a kernel sees it."""

from libc.limits cimport INT_MAX
from libc.stdlib cimport free

from cism_core.native.arena cimport Arena
from cism_core.native.builder cimport Builder
from cism_core.native.embedded cimport Pictures, place_embedded, read_pictures
from cism_core.native.forward cimport Slice, replay_slice, run_slice, store_memory
from cism_core.native.kernels cimport GROUP, LANES, count_of, find_tiles, round_up
from cism_core.native.network cimport LOGIT_ROWS, Network, build_network, build_scratch
from cism_core.native.paged_attention cimport KvPool, Tap, Token
from cism_core.native.sampler cimport Rules, Selection, read_readout, read_rules, write_reading
from cism_core.native.states cimport States
from cism_core.native.workspace cimport SLICE_TOKENS, STAGES, Recording

import numpy as np

from cism_core.native.paged_attention import block_bytes
from cism_core.models.cache_groups import cache_groups


cdef class Transformer:
    cdef Network network
    cdef Arena arena, scratch, pool, table_rows
    cdef States states
    cdef dict recorded
    cdef object look_up, load_sublayer
    cdef list windows  # of the cache groups
    cdef int max_context, token_types, blocks, slice_tokens
    cdef int depth  # the sublayers that a step runs
    cdef bint is_encoder
    cdef Pictures pictures
    cdef int memory_length, head_size
    cdef readonly int threads

    def __cinit__(self, architecture, weights, *, int token_count, str kernel, int threads,
                  bint quantise_activations, str kv_precision, look_up=None, int slice_tokens=SLICE_TOKENS,
                  load_sublayer=None):
        if architecture.table and look_up is None:
            raise ValueError("nothing looks up the model's table")
        self.look_up, self.load_sublayer, self.slice_tokens = look_up, load_sublayer, slice_tokens
        self.arena = Arena()
        cdef Builder builder = Builder(self.arena, architecture, weights, quantise_activations)
        self.states = States(architecture, block_bytes(architecture, kv_precision))
        self.network.workspace.states, builder.state_places = &self.states.work, list(self.states.places)
        build_network(&self.network, builder, architecture, token_count, find_tiles(kernel), kv_precision,
                      slice_tokens)
        self.recorded, self.depth = builder.recorded, self.network.sublayer_count
        self.windows = [group.window for group in cache_groups(architecture)]
        self.max_context = architecture.max_context
        self.token_types = architecture.token_types
        self.is_encoder = architecture.is_encoder
        self.pictures = read_pictures(architecture)
        self.memory_length = architecture.memory_length
        self.head_size = architecture.layers[0].cross_attention.head_size if self.memory_length else 0
        self.set_threads(threads)

    def set_threads(self, int threads):
        if threads < 1:
            raise ValueError("there must be at least one thread")
        cdef Arena scratch = Arena()
        cdef Network network = self.network  # a copy, so that a failure changes nothing
        build_scratch(&network, scratch, threads)
        self.network, self.scratch, self.threads = network, scratch, threads

    def set_pool(self, memory):
        cdef Arena pool = Arena()
        cdef KvPool *kv_pool = self.network.workspace.kv_pool
        kv_pool.memory = <char *>pool.borrow(memory, "B", 1, True)
        self.pool, self.blocks = pool, len(memory) // kv_pool.block_stride
        self.states.pool_blocks, self.states.drafts = self.blocks, {}

    @property
    def state_blocks(self):
        return self.states.blocks

    def record_inputs(self, names=None, *, int tokens=INT_MAX, sublayers=None):
        cdef Recording *recordings = <Recording *>self.arena.zeros(len(self.recorded), sizeof(Recording))
        for name in self.recorded if names is None else names:
            recordings[<int>self.recorded[name][0]].is_wanted = True
        self.network.workspace.recordings = recordings
        self.network.workspace.recorded_tokens = max(tokens, <int>LOGIT_ROWS)  # so that the head loses no row
        self.depth = self.network.sublayer_count
        if sublayers is not None:
            self.depth = min(self.depth, <int>sublayers)

    def take_inputs(self, names=None):
        cdef Recording *recording
        cdef int width
        taken = {}
        for name in self.recorded if names is None else names:
            number, size = self.recorded[name]
            recording, width = self.network.workspace.recordings + <int>number, round_up(size, GROUP)
            if recording.count < 0:
                raise MemoryError
            if recording.count:
                rows = (<char *>recording.rows)[:recording.count * width * sizeof(float)]
                taken[name] = np.frombuffer(rows, np.float32).reshape(-1, width)[:, :size]
                free(recording.rows)
                recording.rows, recording.count = NULL, 0
        return taken

    def record_seconds(self):
        seconds = np.zeros(STAGES)
        self.network.workspace.seconds = <double *>self.arena.borrow(seconds, "d", STAGES, True)
        return seconds

    def run(self, chunks):
        cdef Arena arena = Arena()
        cdef int token_count = 0, selection_count = 0
        for chunk in chunks:
            if not 0 <= chunk.start < chunk.end <= self.max_context:
                raise ValueError(f"positions {chunk.start} to {chunk.end} are not in the model's context")
            if self.is_encoder and chunk.start:
                raise ValueError("an encoder's chunk must be its whole sequence")
            token_count += chunk.end - chunk.start
            selection_count += len(chunk.readouts)
        cdef Token *tokens = <Token *>arena.zeros(token_count, sizeof(Token))
        cdef Selection *selections = <Selection *>arena.zeros(selection_count, sizeof(Selection))
        token_count = selection_count = 0
        for chunk in chunks:
            self.read_chunk(arena, chunk, tokens, token_count, selections + selection_count)
            token_count += chunk.end - chunk.start
            selection_count += len(chunk.readouts)
        self.states.read_chunks(arena, chunks)

        with nogil:
            self.run_slices(tokens, token_count, selections, selection_count)

        results = []
        for chunk in chunks:
            selection_count = len(chunk.readouts)
            results.append([write_reading(selections + i) for i in range(selection_count)])
            selections += selection_count
        return results

    def keep_drafts(self, kept):
        cdef Arena arena = Arena()
        cdef int first = 0, count = self.states.read_kept_drafts(arena, kept)
        cdef Slice piece
        piece.network = &self.network
        with nogil:
            while first < count:
                piece.count = self.states.take_slice(first, min(count - first, self.slice_tokens))
                replay_slice(&piece, self.threads)
                first += piece.count

    cdef void read_chunk(self, Arena arena, object chunk, Token *tokens, int first,
                         Selection *selections) except *:
        cdef int i, start = chunk.start, end = chunk.end, vocab_size = self.network.vocabulary.size
        cdef const int *ids = <int *>arena.borrow(chunk.tokens, "i", end)
        cdef const int **block_tables = self.read_block_tables(arena, chunk)
        cdef int second_text = end if chunk.second_text is None or self.token_types < 2 else chunk.second_text
        cdef const Tap *tap = self.read_tap(arena, chunk.tap, end) if chunk.tap is not None else NULL
        cdef Token *token = tokens + first
        for i in range(start, end):
            if not 0 <= ids[i] < vocab_size:
                raise ValueError(f"token id {ids[i]} is outside the vocabulary of {vocab_size}")
            token.id, token.position, token.block_tables, token.tap = ids[i], i, block_tables, tap
            token.last_visible, token.type = end - 1 if self.is_encoder else i, i >= second_text
            token.coordinates[0] = token.coordinates[1] = token.coordinates[2] = i
            token += 1
        if chunk.embedded:
            place_embedded(&self.pictures, arena, chunk.embedded, tokens + first, start, end)
        for i in range(start, min(end, self.memory_length)):
            if tokens[first + i - start].row == NULL:
                raise ValueError(f"the first {self.memory_length} positions must have an encoder's rows")
        if not chunk.readouts:
            return
        cdef const Rules *rules = read_rules(&self.network.vocabulary, arena, chunk, ids)
        for i, readout in enumerate(chunk.readouts):
            read_readout(&self.network.vocabulary, arena, readout, selections + i)
            if not (selections[i - 1].position if i else start) <= selections[i].position < end or (
                selections[i].position < self.memory_length
            ):
                raise ValueError("a chunk's readouts must lie inside it, in rising order")
            if readout.hidden is not None:
                selections[i].hidden_out = <float *>arena.borrow(readout.hidden, "f",
                                                                 self.network.workspace.hidden_size, True)
            elif not self.network.head.units:
                raise ValueError("the model has no head to give logits")
            selections[i].rules = rules
            selections[i].token_index = first + selections[i].position - start

    cdef const Tap *read_tap(self, Arena arena, object asked, size_t end) except NULL:
        cdef Tap *tap = <Tap *>arena.zeros(1, sizeof(Tap))
        tap.count = len(asked.heads) // 2
        tap.heads = <int *>arena.borrow(asked.heads, "i", 2 * tap.count)
        tap.out = <float *>arena.borrow(asked.out, "f", end * tap.count * self.head_size, True)
        return tap

    cdef const int **read_block_tables(self, Arena arena, object chunk) except NULL:
        """Checks every entry that attention will use. Those before a window may hold anything."""
        if len(chunk.block_tables) != len(self.windows):
            raise ValueError(f"a chunk needs a block table for each of {len(self.windows)} cache groups")
        cdef const int **tables = <const int **>arena.zeros(len(self.windows), sizeof(int *))
        cdef int group, i, first, count = count_of(chunk.end, LANES)
        for group, window in enumerate(self.windows):
            tables[group] = <int *>arena.borrow(chunk.block_tables[group], "i", count)
            first = max(0, chunk.start + 1 - window) if window else 0
            for i in range(first // LANES, count):
                if not 0 <= tables[group][i] < self.blocks:
                    raise ValueError(f"block {tables[group][i]} is outside the pool of {self.blocks}")
        return tables

    cdef int run_slices(self, const Token *tokens, int count, Selection *selections,
                        int selection_count) except -1 nogil:
        cdef Selection *end = selections + selection_count
        cdef Slice piece
        cdef int first = 0
        piece.network = &self.network
        while first < count:
            piece.tokens = tokens + first
            piece.first_index = first
            piece.count = self.states.take_slice(
                first, slice_length(piece.tokens, count - first, self.slice_tokens, self.memory_length)
            )
            if piece.tokens.position < self.memory_length:
                store_memory(&piece, self.threads)
                first += piece.count
                continue
            piece.selections = selections
            while selections < end and selections.token_index < first + piece.count:
                selections += 1
            piece.selection_count = selections - piece.selections
            if self.network.per_layer != NULL:
                piece.table_rows = self.read_table(piece.tokens, piece.count)
            if self.load_sublayer is None:
                piece.first_sublayer, piece.end_sublayer = 0, self.depth
                run_slice(&piece, self.threads)
            else:
                self.run_by_sublayer(&piece)
            first += piece.count
        return 0

    cdef int run_by_sublayer(self, Slice *piece) except -1 with gil:
        if self.network.workspace.recordings == NULL:
            raise ValueError("only a pass that records its inputs can stop between sublayers")
        for index in range(self.network.sublayer_count):
            self.load_sublayer(index)
            piece.first_sublayer, piece.end_sublayer = index, index + 1
            with nogil:
                run_slice(piece, self.threads)
        return 0

    cdef const float *read_table(self, const Token *tokens, int count) except NULL with gil:
        """The tokens' rows, which last until the next call."""
        cdef size_t columns = self.network.per_layer.layers * self.network.per_layer.size
        self.table_rows = Arena()
        rows = self.look_up([tokens[i].id for i in range(count)])
        return <float *>self.table_rows.borrow(rows, "f", count * columns)


cdef int slice_length(const Token *tokens, int count, int most, int memory_length) noexcept nogil:
    """Up to `most` tokens, without parting any from one that it sees. So it may take more.

    They are all of a memory, or all of text.
    """
    cdef int following, length = 0
    while length < count and (tokens[length].position < memory_length) == (tokens.position < memory_length):
        following = length + 1 + tokens[length].last_visible - tokens[length].position
        if length and following > most:
            break
        length = following
    return length
