/* Turns queries, keys and values into the codes that `kv_layout.h` describes. */

INLINE void add_and_subtract_neighbours(const float *restrict x, float *restrict sums, float *restrict differences) {
    _Pragma("GCC unroll 1") for (int i = 0; i < CISM_LANES / 2; i++) {
        sums[i] = x[2 * i] + x[2 * i + 1];
        differences[i] = x[2 * i] - x[2 * i + 1];
    }
}

/* A Hadamard transform, in as many rounds as `width` has factors of two. The two buffers take turns, and *x is
 * then the one with the result. It spreads a key's few large channels over the others, so its codes are finer.
 * Returns the factor by which it multiplies every dot product. */
INLINE int mix_channels(float **x, float **spare, int width) {
    const int gain = width & -width;
    for (int mixed = 1; mixed < gain; mixed *= 2) {
        float *const from = *x, *const to = *spare;
        for (int i = 0; i < width; i += CISM_LANES)
            add_and_subtract_neighbours(from + i, to + i / 2, to + (width + i) / 2);
        *x = to;
        *spare = from;
    }
    return gain;
}

/* Saturates as fp16 does, which also leaves no NaN: every scale is finite, and every code in range. */
INLINE void saturate(float *x, int width) {
    for (int i = 0; i < width; i += WIDTH) store(x + i, clamp(load(x + i), -65504, 65504));
}

/* The scale at which `peak` becomes the code `most`. Its floor keeps denormals out of later products. */
INLINE float scale_for(float peak, int most) { return (peak > 1e-12f ? peak : 1e-12f) / most; }

INLINE void round_to_codes(const float *x, int width, float scale, int zero, void *codes) {
    const float inverse = 1 / scale;
    for (int i = 0; i < width; i += WIDTH)
        store_bytes((uint8_t *)codes + i, (ints)(load(x + i) * inverse + CISM_ROUNDER) + zero);
}

/* Fills `codes` from -127 to 127, around `zero`, and gives their scale. */
INLINE float encode_head(const float *x, int width, int zero, uint8_t *codes) {
    floats peaks = splat(0);
    for (int i = 0; i < width; i += WIDTH) peaks = larger(magnitude(load(x + i)), peaks);
    const float scale = scale_for(largest_lane(peaks), 127);
    round_to_codes(x, width, scale, zero, codes);
    return scale;
}

/* The largest sum of a set's positive channels, or of its negative ones: (sum of sizes + size of sum) / 2. */
INLINE float largest_set(const float *query, int width) {
    float peaks[2] = {0, 0};
    for (int i = 0; i < width; i += 8)
        UNROLL for (int set = 0; set < 2; set++) {
            const float *x = query + i + 2 * set;
            const float sizes = (fabsf(x[0]) + fabsf(x[4])) + (fabsf(x[1]) + fabsf(x[5]));
            const float twice = sizes + fabsf((x[0] + x[4]) + (x[1] + x[5]));
            peaks[set] = twice > peaks[set] ? twice : peaks[set];
        }
    return (peaks[0] > peaks[1] ? peaks[0] : peaks[1]) / 2;
}

TILE void encode_query(float *query, float *spare, int width, cism_query *out) {
    saturate(query, width);
    const int gain = mix_channels(&query, &spare, width);
    const float scale = scale_for(largest_set(query, width), CISM_QUERY_SET - CISM_SET_ROUNDING);
    round_to_codes(query, width, scale, 0, out->codes);
    int32_t total = 0;
    for (int i = 0; i < width; i++) total += out->codes[i];
    out->scale = scale / gain;
    out->start = -CISM_KEY_ZERO * total;
}

TILE void encode_kv(float *key, float *value, float *spare, int width, int slot, char *block) {
    saturate(key, width);
    mix_channels(&key, &spare, width);
    uint8_t *codes = (uint8_t *)spare;
    ((float *)(block + cism_key_scales(width)))[slot] = encode_head(key, width, CISM_KEY_ZERO, codes);
    for (int i = 0; i < width; i += 4) memcpy(block + i * CISM_LANES + 4 * slot, codes + i, 4);

    saturate(value, width);
    ((float *)(block + cism_value_scales(width)))[slot] = encode_head(value, width, 0, codes);
    char *column = block + cism_value_codes(width) + slot / 4 * 4 * width + slot % 4;
    for (int i = 0; i < width; i++) column[4 * i] = codes[i];
}
