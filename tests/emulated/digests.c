/* Runs every tile of every kernel that it can on the same seeded inputs, and prints a hash of the results:
 * one line of "kernel tile hash" each. */
#include <math.h>
#include <stdio.h>
#include <string.h>

#include "tiles.h"

enum { GROUPS = 11, DEPTH = GROUPS * CISM_GROUP, ROWS = 13, BLOCKS = 11, WIDE = BLOCKS * CISM_LANES, PLANE = 2048 };
enum { TOKENS = 72 };

static uint64_t state, hash;
static float inputs[ROWS][DEPTH], weights[BLOCKS][DEPTH * CISM_LANES], out[ROWS * DEPTH * CISM_LANES];
static uint16_t halves[BLOCKS][DEPTH * CISM_LANES];

/* Mostly of one size, with outliers, zeros, and values that are denormal as fp16. */
static void fill(float *x, size_t count) {
    for (size_t i = 0; i < count; i++) {
        state = state * 6364136223846793005u + 1442695040888963407u;
        const int kind = state >> 24 & 63;
        x[i] = (int32_t)(state >> 32) * 0x1p-31f * (kind == 0 ? 40 : kind == 1 ? 0 : kind == 2 ? 1e-5f : 1);
    }
}

static void note(const void *data, size_t bytes) {
    for (size_t i = 0; i < bytes; i++) hash = (hash ^ ((const uint8_t *)data)[i]) * 1099511628211u;
}

static void note_float(float x) { note(&x, sizeof x); }

static void report(const cism_tiles *tiles, const char *tile) {
    printf("%s %s %016llx\n", tiles->name, tile, (unsigned long long)hash);
    hash = 0;
}

static void check_codes(const cism_tiles *tiles, int format, const char *name) {
    static cism_group groups[TOKENS / CISM_TOKEN_TILE][GROUPS][CISM_TOKEN_TILE];
    static cism_split splits[TOKENS / CISM_TOKEN_TILE][GROUPS][CISM_TOKEN_TILE];
    static uint8_t scales[PLANE], planes[CISM_PLANES * PLANE];
    const cism_unit unit = {format, GROUPS, scales, planes, PLANE};
    float importance[DEPTH];
    for (int k = 0; k < DEPTH; k++) importance[k] = fabsf(inputs[0][k]) + 0.01f;
    memset(planes, 0, sizeof planes);
    tiles->pack(weights[0], importance, 1, 0, &unit);
    note(scales, cism_scales_offset(format, GROUPS));
    note(planes, sizeof planes);
    tiles->unpack(&unit, out);
    note(out, sizeof(float) * DEPTH * CISM_UNIT);
    for (int t = 0; t < TOKENS; t++) {
        const int tile = t / CISM_TOKEN_TILE, place = t % CISM_TOKEN_TILE;
        tiles->quantise(inputs[t % ROWS], GROUPS, &groups[tile][0][place]);
        if (tiles->split_signs) tiles->split_signs(&groups[tile][0][place], GROUPS, &splits[tile][0][place]);
    }
    note(groups, sizeof groups);
    static const int counts[] = {1, 2, 3, 4, 5, 6, 7, 8, 9, 17, 24, 29, TOKENS};
    for (int round = 0; round < 3; round++) { /* as packed; then the largest and least codes, which must not saturate */
        if (round) memset(planes, round == 2 ? 0 : format == CISM_FP4 ? 0x77 : 0xFF, sizeof planes);
        for (size_t i = 0; i < sizeof counts / sizeof *counts; i++) {
            tiles->multiply_codes(&unit, (cism_codes){groups[0][0], splits[0][0]}, counts[i], out, CISM_UNIT);
            note(out, sizeof(float) * counts[i] * CISM_UNIT);
        }
    }
    report(tiles, name);
}

/* Rows of weights that equal the tokens, or their negatives, give the largest sums that the bounds allow. */
static void check_bounded(const cism_tiles *tiles) {
    static cism_group groups[2][GROUPS][CISM_TOKEN_TILE];
    static uint8_t scales[PLANE], planes[CISM_PLANES * PLANE];
    static float panels[2][DEPTH][CISM_LANES];
    const cism_unit unit = {CISM_INT8, GROUPS, scales, planes, PLANE};
    for (int k = 0; k < DEPTH; k++)
        for (int row = 0; row < CISM_LANES; row++) panels[1][k][row] = -(panels[0][k][row] = inputs[row % ROWS][k]);
    tiles->pack(panels[0][0], inputs[3], 0, 1, &unit);
    note(planes, sizeof planes);
    for (int t = 0; t < ROWS; t++)
        tiles->quantise_bounded(inputs[t], GROUPS, &groups[t / CISM_TOKEN_TILE][0][t % CISM_TOKEN_TILE]);
    note(groups, sizeof groups);
    for (int tokens = 1; tokens <= ROWS; tokens++) {
        if (tiles->multiply_bounded) tiles->multiply_bounded(&unit, groups[0][0], tokens, out, CISM_UNIT);
        else tiles->multiply_codes(&unit, (cism_codes){groups[0][0], NULL}, tokens, out, CISM_UNIT);
        note(out, sizeof(float) * tokens * CISM_UNIT);
    }
    report(tiles, "bounded");
}

static void check_floats(const cism_tiles *tiles, int half) {
    const char *blocks[BLOCKS];
    for (int b = 0; b < BLOCKS; b++) {
        tiles->narrow(weights[b], DEPTH * CISM_LANES, halves[b]);
        blocks[b] = half ? (const char *)halves[b] : (const char *)weights[b];
    }
    note(halves, sizeof halves);
    for (int rows = 1; rows <= ROWS; rows++) {
        const cism_product product = {inputs[0], DEPTH, rows, blocks, blocks, half, out, WIDE};
        tiles->multiply_panels(&product, BLOCKS, 97);
        note(out, sizeof(float) * rows * WIDE);
        tiles->mix_values(&product, 101, WIDE);
        note(out, sizeof(float) * rows * WIDE);
    }
    report(tiles, half ? "fp16-products" : "fp32-products");
}

/* Rows 0 and 1 are the queries that come nearest to overflowing. Key 0 matches them, and values are at the limit. */
static void check_kv(const cism_tiles *tiles, int width) {
    enum { MOST = 80, SPAN_BLOCKS = CISM_SPAN / CISM_LANES };
    static float cache[SPAN_BLOCKS][MOST * CISM_LANES], queries[ROWS * MOST], scratch[ROWS * CISM_SPAN];
    float key[MOST], value[MOST], spare[MOST];
    const char *blocks[SPAN_BLOCKS];
    cism_view views[ROWS];
    memset(cache, 0xFF, sizeof cache); /* the last slots stay NaN */
    memset(queries, 0, sizeof queries);
    for (int b = 0; b < SPAN_BLOCKS; b++) blocks[b] = (char *)cache[b];
    for (int p = 0; p < 250; p++) {
        for (int i = 0; i < width; i++) {
            key[i] = p == 0 ? !i : weights[2][p * 17 + i];
            value[i] = p % 3 ? weights[3][p * 19 + i] : i % 2 ? 50 : -50;
        }
        tiles->encode_kv(key, value, spare, width, p % CISM_LANES, (char *)cache[p / CISM_LANES]);
    }
    for (int row = 0; row < ROWS; row++) {
        for (int i = 0; i < width; i++) key[i] = row < 2 ? !i * (row ? -9 : 9) : inputs[row][i] * (row - 2) / 64;
        tiles->encode_query(key, spare, width, (cism_query *)(queries + row * width));
        views[row] = (cism_view){row < 4 ? -9 : 5 * row, 249 - 7 * row};
    }
    note(cache, sizeof cache);
    note(queries, sizeof queries);
    for (int rows = 1; rows <= ROWS; rows++) {
        const cism_span span = {queries, views, rows, width, 0, 4 - rows % 3, blocks, blocks, 4, scratch, out};
        memset(out, 0, sizeof(float) * rows * (CISM_LANES + width));
        tiles->attend_codes(&span);
        note(out, sizeof(float) * rows * (CISM_LANES + width));
    }
    report(tiles, width == 64 ? "int8-kv" : "int8-kv-odd");
}

static void check_rows(const cism_tiles *tiles) {
    for (int row = 0; row + 1 < ROWS; row++) {
        const float *x = inputs[row], *y = inputs[row + 1];
        tiles->normalise(x, 101, row % 2, 1e-5f, y, out);
        tiles->activate(row % (CISM_SIGMOID + 1), out, row % 2 ? y : NULL, 101);
        note(out, sizeof(float) * 101);
        const float peak = tiles->maximum(x, WIDE);
        note_float(peak);
        note_float(tiles->exponentiate(x, WIDE, peak, 1 + row, out));
        tiles->merge_softmax(out, y, 48);
        note(out, sizeof(float) * WIDE);
        note_float(tiles->find_above(x, row, 101, 0.97f));
        note_float(tiles->scan((const uint8_t *)weights[row % BLOCKS], sizeof weights[0]) >> 8);
    }
    report(tiles, "rows");
}

/* Each tile takes a strip through one token, two, and so on: first to another place, and from then on in place. */
static void check_states(const cism_tiles *tiles) {
    enum { KEYS = 21 };
    static float state[KEYS * CISM_STRIP], rows[ROWS][DEPTH];
    const cism_timing timing = {101, inputs[1], inputs[2], 0.05f, 30};
    for (int tile = 0; tile < 4; tile++)
        for (int tokens = 1; tokens <= ROWS; tokens++) {
            memcpy(rows, inputs, sizeof rows);
            for (int t = 0; t < ROWS; t++) tiles->find_decays(&timing, rows[t] + 128, rows[t] + 240);
            const cism_strip strip = {tokens == 1 ? weights[4] : state, state, state, tile == 0 ? 3 : tile == 1 ? 1 : KEYS,
                                      tokens, DEPTH};
            const cism_access access = {rows[0] + 32, rows[0] + 65, rows[0], rows[0] + 240, tile == 2 ? rows[0] + 241 : NULL};
            if (tile == 0) tiles->convolve(&strip, weights[5], rows[0] + 32, rows[0]);
            else if (tile == 1) tiles->decay_sums(&strip, rows[0] + 240, rows[0] + 32, rows[0]);
            else tiles->write_and_read(&strip, &access);
            for (int t = 0; t < tokens; t++) {
                note(rows[t], sizeof(float) * (128 + 101));
                note(rows[t] + 240, sizeof(float) * 101);
            }
            note(state, sizeof(float) * strip.rows * CISM_STRIP);
            for (int i = 0; i < KEYS * CISM_STRIP; i++) state[i] = fmodf(state[i], 3); /* so that it stays finite */
        }
    report(tiles, "states");
}

int main(void) {
    for (int row = 0; row < ROWS; row++) fill(inputs[row], DEPTH);
    for (int b = 0; b < BLOCKS; b++) fill(weights[b], DEPTH * CISM_LANES);
    for (int k = 0; k < DEPTH; k++) inputs[3][k] = 1; /* every code is 127 */
    for (int k = 0; k < DEPTH; k++) inputs[5][k] = -1;
    weights[2][5] = 1e6f;                             /* too large for fp16 */
    const cism_tiles *all[] = {cism_portable(), cism_avx2(),        cism_avx_vnni(),
                               cism_avx512(),   cism_avx512_vnni(), cism_neon()};
    for (size_t i = 0; i < sizeof all / sizeof *all; i++) {
        if (!all[i]) continue;
        check_codes(all[i], CISM_INT8, "int8");
        check_codes(all[i], CISM_INT4, "int4");
        check_codes(all[i], CISM_FP4, "fp4");
        check_bounded(all[i]);
        check_floats(all[i], 0);
        check_floats(all[i], 1);
        check_kv(all[i], 64);
        check_kv(all[i], 80);
        check_rows(all[i]);
        check_states(all[i]);
    }
    return 0;
}
