"""The Python face of the forward pass. Every id and size is checked here, before a kernel sees it."""

from cism_core.native.arena cimport Arena
from cism_core.native.attention cimport Tile, Token, schedule
from cism_core.native.forward cimport forward
from cism_core.native.kernels cimport LANES, count_of, find_tiles
from cism_core.native.network cimport (
    SITES, SLICE_TOKENS, STAGES, Network, Slice, build_network, build_scratch,
)
from cism_core.native.sampler cimport Choice, Rules, read_pick, read_rules, write_picked
from cism_core.native.team cimport run_team

import numpy as np

STAGE_NAMES = (
    "norms", "query, key, value", "rotate and store", "attention", "attention output", "gate, up",
    "activation", "down", "head", "sampler",
)


cdef class Transformer:
    cdef Network network
    cdef Arena arena, scratch, pool
    cdef Tile *tiles
    cdef int max_context, blocks
    cdef readonly int threads

    def __cinit__(self, architecture, weights, *, int token_count, str kernel, int threads,
                  bint quantise_activations, bint half_kv):
        self.arena = Arena()
        build_network(&self.network, self.arena, architecture, weights, token_count, find_tiles(kernel),
                      quantise_activations, half_kv)
        self.tiles = <Tile *>self.arena.zeros(SLICE_TOKENS * self.network.attention.group, sizeof(Tile))
        self.max_context = architecture.max_context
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
        self.network.attention.pool = <char *>pool.borrow(memory, "B", 1, True)
        self.pool, self.blocks = pool, len(memory) // self.network.attention.block_stride

    def record_squares(self):
        squares = np.zeros((self.network.layer_count + 1, SITES, self.network.widest))
        self.network.squares = <double *>self.arena.borrow(squares, "d", squares.size, True)
        return squares

    def record_seconds(self):
        seconds = np.zeros(STAGES)
        self.network.seconds = <double *>self.arena.borrow(seconds, "d", STAGES, True)
        return seconds

    def run(self, chunks):
        cdef Arena arena = Arena()
        cdef int token_count = 0, choice_count = 0
        for chunk in chunks:
            if not 0 <= chunk.start < chunk.end <= self.max_context:
                raise ValueError(f"positions {chunk.start} to {chunk.end} are not in the model's context")
            token_count += chunk.end - chunk.start
            choice_count += len(chunk.picks)
        cdef Token *tokens = <Token *>arena.zeros(token_count, sizeof(Token))
        cdef Choice *choices = <Choice *>arena.zeros(choice_count, sizeof(Choice))
        token_count = choice_count = 0
        for chunk in chunks:
            self.read_chunk(arena, chunk, tokens, token_count, choices + choice_count)
            token_count += chunk.end - chunk.start
            choice_count += len(chunk.picks)

        with nogil:
            self.run_slices(tokens, token_count, choices, choice_count)

        results = []
        for chunk in chunks:
            choice_count = len(chunk.picks)
            results.append([write_picked(choices + i) for i in range(choice_count)])
            choices += choice_count
        return results

    cdef void read_chunk(self, Arena arena, object chunk, Token *tokens, int first, Choice *choices) except *:
        cdef int i, start = chunk.start, end = chunk.end, vocab_size = self.network.vocabulary.size
        cdef const int *ids = <int *>arena.borrow(chunk.tokens, "i", end)
        cdef const int *block_table = <int *>arena.borrow(chunk.block_table, "i", count_of(end, LANES))
        for i in range(count_of(end, LANES)):
            if not 0 <= block_table[i] < self.blocks:
                raise ValueError(f"block {block_table[i]} is outside the pool of {self.blocks}")
        for i in range(start, end):
            if not 0 <= ids[i] < vocab_size:
                raise ValueError(f"token id {ids[i]} is outside the vocabulary of {vocab_size}")
            tokens[first + i - start] = Token(ids[i], i, block_table)
        if not chunk.picks:
            return
        cdef const Rules *rules = read_rules(&self.network.vocabulary, arena, chunk, ids)
        for i, pick in enumerate(chunk.picks):
            read_pick(&self.network.vocabulary, arena, pick, choices + i)
            if not (choices[i - 1].position if i else start) <= choices[i].position < end:
                raise ValueError("a chunk's picks must lie inside it, in rising order")
            choices[i].rules = rules
            choices[i].token_index = first + choices[i].position - start

    cdef int run_slices(self, const Token *tokens, int count, Choice *choices,
                        int choice_count) except -1 nogil:
        cdef Choice *end = choices + choice_count
        cdef Slice piece
        cdef int i, first
        piece.network = &self.network
        for i in range(count_of(count, SLICE_TOKENS)):
            first = i * SLICE_TOKENS
            piece.tokens = tokens + first
            piece.first_index = first
            piece.count = min(SLICE_TOKENS, count - first)
            piece.schedule = schedule(&self.network.attention, piece.tokens, piece.count, self.threads,
                                      self.tiles)
            piece.choices = choices
            while choices < end and choices.token_index < first + piece.count:
                choices += 1
            piece.choice_count = choices - piece.choices
            run_team(self.threads, forward, &piece)
        return 0
