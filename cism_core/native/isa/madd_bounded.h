/* A unit of bounded codes times any number of tokens, on x86 without VNNI.
 *
 * Each half of a group is summed in 16 bits. The sum may wrap on the way, but with half_starts to cancel the
 * 128 in the weights' codes, it ends in range. So a register of weights costs one multiplication and one addition. */

enum { BOUNDED_TOKENS = 4, BOUNDED_PARTS = 2 };

typedef uint16_t wrapping_shorts __attribute__((vector_size(4 * WIDTH)));

INLINE shorts wrapping_sum(shorts a, shorts b) { return (shorts)((wrapping_shorts)a + (wrapping_shorts)b); }

/* `tokens` tokens times the two registers of rows from `row` on. */
INLINE void bounded_tile(int tokens, const cism_unit *unit, int row, const cism_group *inputs, float *out,
                         size_t out_stride) {
    floats sums[BOUNDED_TOKENS][BOUNDED_PARTS] = {{{0}}};
    const uint8_t *codes = unit->codes + 4 * row, *scales = unit->scales + cism_scales_offset(CISM_INT8, 0) + row;
    const size_t plane_stride = unit->plane_stride, next_tile = (size_t)unit->groups * CISM_TOKEN_TILE;
    for (int left = unit->groups; left; left--) {
        shorts halves[BOUNDED_TOKENS][BOUNDED_PARTS];
        UNROLL for (int r = 0; r < CISM_PLANES; r++) {
            words weights[BOUNDED_PARTS];
            UNROLL for (int p = 0; p < BOUNDED_PARTS; p++) {
                weights[p] = (words)load(codes + r * plane_stride + 4 * p * WIDTH);
                PIN(weights[p]);
            }
            UNROLL for (int t = 0; t < tokens; t++) {
                const ints four = broadcast(inputs[t].codes + 4 * r);
                const shorts start = (shorts)((words){0} + inputs[t].half_starts);
                UNROLL for (int p = 0; p < BOUNDED_PARTS; p++) {
                    halves[t][p] = wrapping_sum(r ? halves[t][p] : start, pair_bytes(weights[p], four));
                    PIN(halves[t][p]);
                }
            }
        }
        UNROLL for (int p = 0; p < BOUNDED_PARTS; p++) {
            const floats scale = load_bytes(scales + p * WIDTH);
            UNROLL for (int t = 0; t < tokens; t++) {
                const floats x = to_floats(pair_shorts(halves[t][p], (shorts){0} + 1)) * inputs[t].scale;
                sums[t][p] = fused(x, scale, sums[t][p]);
            }
        }
        prefetch((const char *)(inputs + next_tile) + row * 8);
        prefetch((const char *)(inputs + next_tile) + row * 8 + 64);
        codes += cism_run_bytes(CISM_INT8), scales += CISM_UNIT, inputs += CISM_TOKEN_TILE;
    }
    UNROLL for (int t = 0; t < tokens; t++)
        UNROLL for (int p = 0; p < BOUNDED_PARTS; p++)
            store(out + t * out_stride + row + p * WIDTH, sums[t][p] * load(unit->scales + 4 * (row + p * WIDTH)));
}

TILE void multiply_bounded(const cism_unit *unit, const cism_group *inputs, int tokens, float *out,
                           size_t out_stride) {
    const int turn = (unit->groups * BOUNDED_TOKENS + tokens - 1) / tokens; /* groups of the next unit to prefetch */
    for (int token = 0, fetched = 0; token < tokens; token += BOUNDED_TOKENS) {
        for (int i = 0; i < turn && fetched < unit->groups; i++)
            prefetch_group(CISM_INT8, unit, unit->groups + fetched++);
        const cism_group *tile = inputs + (token - token % CISM_TOKEN_TILE) * unit->groups + token % CISM_TOKEN_TILE;
        _Pragma("GCC unroll 1") for (int row = 0; row < CISM_UNIT; row += BOUNDED_PARTS * WIDTH) {
            WITH_COUNT(tokens - token, BOUNDED_TOKENS, bounded_tile, unit, row, tile, out + token * out_stride,
                       out_stride);
        }
    }
}
