/* An 8-bit unit times any number of tokens, on x86 without VNNI.
 *
 * pair_bytes would saturate on unsigned weights and signed activations. It cannot on the activations' magnitudes
 * and signed weights, since 2 * 127 * 128 fits in 16 bits. So each activation's sign moves to its weight, by an
 * xor straight from memory, and nothing is unpacked: a code ^ 0x80 is its weight w, and a code ^ 0x7F is -w - 1.
 * The start of the dot makes up for those ones. */

enum { PASS_TOKENS = 64 }; /* that share one reading of the weights: their sums stay in the first-level cache */

TILE void split_signs(const cism_group *input, int groups, cism_split *out) {
    const __m256i zero = _mm256_setzero_si256();
    for (int g = 0; g < groups; g++, input += CISM_TOKEN_TILE, out += CISM_TOKEN_TILE) {
        const __m256i codes = _mm256_loadu_si256((const void *)input->codes);
        const __m256i negative = _mm256_cmpgt_epi8(zero, codes), magnitudes = _mm256_abs_epi8(codes);
        const __m256i taken = _mm256_sad_epu8(_mm256_and_si256(magnitudes, negative), zero); /* in four parts */
        const __m128i halves = _mm_add_epi32(_mm256_castsi256_si128(taken), _mm256_extracti128_si256(taken, 1));
        _mm256_storeu_si256((void *)out->magnitudes, magnitudes);
        _mm256_storeu_si256((void *)out->flips, _mm256_xor_si256(negative, _mm256_set1_epi8(-128)));
        out->scale = input->scale;
        out->unround = input->unround;
        out->start = CISM_ROUNDER_BITS + _mm_cvtsi128_si32(halves) + _mm_extract_epi32(halves, 2);
    }
}

/* Adds one group of one token to its sums, as cism_group lays down. */
INLINE void add_byte_group(const uint8_t *const planes[CISM_PLANES], const floats scales[UNIT_PARTS],
                           const cism_split *input, floats sums[UNIT_PARTS]) {
    __asm__ volatile("" ::: "memory"); /* or GCC would copy the weights to the stack, once for all tokens */
    ints dots[UNIT_PARTS];
    UNROLL for (int p = 0; p < UNIT_PARTS; p++) dots[p] = (ints){0} + input->start;
    UNROLL for (int r = 0; r < CISM_PLANES; r++) {
        const ints magnitudes = broadcast(input->magnitudes + 4 * r), flips = broadcast(input->flips + 4 * r);
        UNROLL for (int p = 0; p < UNIT_PARTS; p++) {
            const ints weights = (ints)load(planes[r] + p * sizeof(ints)) ^ flips;
            dots[p] += pair_shorts(pair_bytes((words)magnitudes, weights), (shorts){0} + 1);
            PIN(dots[p]);
        }
    }
    UNROLL for (int p = 0; p < UNIT_PARTS; p++)
        sums[p] = fused(fused((floats)dots[p], splat(input->scale), splat(input->unround)), scales[p], sums[p]);
}

INLINE void byte_pass(const cism_unit *unit, const cism_split *inputs, int tokens, float *out, size_t out_stride) {
    const size_t tile_stride = (size_t)unit->groups * CISM_TOKEN_TILE;
    const uint8_t *planes[CISM_PLANES], *scale_bytes = unit->scales + cism_scales_offset(CISM_INT8, 0);
    UNROLL for (int r = 0; r < CISM_PLANES; r++) planes[r] = unit->codes + r * unit->plane_stride;
    floats sums[PASS_TOKENS][UNIT_PARTS];
    for (int t = 0; t < tokens; t++) {
        floats zero = splat(0);
        PIN(zero); /* or the loop would become a `rep stos`, which is slow to start */
        UNROLL for (int p = 0; p < UNIT_PARTS; p++) sums[t][p] = zero;
    }
    for (const cism_split *end = inputs + tile_stride; inputs < end; inputs += CISM_TOKEN_TILE) {
        floats scales[UNIT_PARTS];
        UNROLL for (int p = 0; p < UNIT_PARTS; p++) scales[p] = load_bytes(scale_bytes + p * WIDTH);
        prefetch(scale_bytes + AHEAD_BYTES);
        /* The first token parts the prefetches. In one burst they would stall the arithmetic behind them. */
        UNROLL for (int r = 0; r < CISM_PLANES; r++) prefetch(planes[r] + AHEAD_BYTES);
        add_byte_group(planes, scales, inputs, sums[0]);
        UNROLL for (int r = 0; r < CISM_PLANES; r++) prefetch(planes[r] + AHEAD_BYTES + 64);
        const cism_split *input = inputs;
        _Pragma("GCC unroll 1") for (int t = 1; t < tokens; t++) {
            input += t % CISM_TOKEN_TILE ? 1 : tile_stride - (CISM_TOKEN_TILE - 1);
            add_byte_group(planes, scales, input, sums[t]);
        }
        scale_bytes += CISM_UNIT;
        UNROLL for (int r = 0; r < CISM_PLANES; r++) {
            planes[r] += cism_run_bytes(CISM_INT8);
            __asm__("" : "+r"(planes[r])); /* keeps each in a register of its own, not worked out anew */
        }
    }
    for (int t = 0; t < tokens; t++)
        UNROLL for (int p = 0; p < UNIT_PARTS; p++)
            store(out + t * out_stride + p * WIDTH, sums[t][p] * load(unit->scales + 4 * p * WIDTH));
}

/* Not inlined, so that its registers are allocated apart from the 4-bit tiles'. */
TILE __attribute__((noinline)) void multiply_bytes(const cism_unit *unit, const cism_split *inputs, int tokens,
                                                   float *out, size_t out_stride) {
    for (int first = 0; first < tokens; first += PASS_TOKENS)
        byte_pass(unit, inputs + first * unit->groups, fewer(tokens - first, PASS_TOKENS), out + first * out_stride,
                  out_stride);
}
