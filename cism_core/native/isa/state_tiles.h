/* Tiles that take a strip of a recurrent state through some tokens. Lanes are channels, and tokens come one
 * after the other, so a prompt gives the same bits however it is cut. */

enum { STRIP_PARTS = CISM_STRIP / WIDTH };
#define EACH_PART UNROLL for (int p = 0, at = 0; p < STRIP_PARTS; p++, at += WIDTH)

/* The input of a convolution at token t, which may lie before the first. */
INLINE const float *input_at(const cism_strip *strip, const float *x, int t) {
    return t < 0 ? strip->before + (strip->rows + t) * CISM_STRIP : x + t * strip->stride;
}

INLINE void prefetch_row(const float *row) {
    UNROLL for (int i = 0; i < CISM_STRIP; i += CISM_LANES) prefetch(row + i);
}

TILE void convolve(const cism_strip *strip, const float *taps, const float *x, float *out) {
    enum { AHEAD = 8 }; /* tokens: their rows are too far apart for the hardware's prefetcher */
    const int rows = strip->rows;
    for (int t = 0; t < strip->tokens; t++) {
        if (t + AHEAD < strip->tokens) {
            prefetch_row(x + (t + AHEAD) * strip->stride);
            prefetch_row(out + (t + AHEAD) * strip->stride);
        }
        floats sums[STRIP_PARTS];
        EACH_PART sums[p] = load(taps + at);
        for (int tap = 0; tap <= rows; tap++) {
            const float *input = input_at(strip, x, t - rows + tap);
            EACH_PART sums[p] = fused(load(taps + (1 + tap) * CISM_STRIP + at), load(input + at), sums[p]);
        }
        EACH_PART store(out + t * strip->stride + at, sums[p]);
    }
    for (int row = 0; row < rows; row++) { /* in place, a row only takes a later one */
        const float *input = input_at(strip, x, strip->tokens - rows + row);
        EACH_PART store(strip->after + row * CISM_STRIP + at, load(input + at));
    }
}

TILE void decay_sums(const cism_strip *strip, const float *decays, const float *keys, float *values) {
    floats sums[STRIP_PARTS];
    EACH_PART sums[p] = load(strip->before + at);
    for (int t = 0; t < strip->tokens; t++, keys += strip->stride, values += strip->stride)
        EACH_PART {
            sums[p] = fused(load(decays + at), sums[p], load(keys + at) * load(values + at));
            store(values + at, sums[p]);
        }
    EACH_PART store(strip->after + at, sums[p]);
}

TILE void write_and_read(const cism_strip *strip, const cism_access *first) {
    const int rows = strip->rows;
    const float *state = strip->before;
    float *const after = strip->after;
    for (int t = 0; t < strip->tokens; t++, state = after) {
        const size_t token = t * strip->stride;
        const float *keys = first->keys + token, *queries = first->queries + token;
        float *values = first->values + token;
        const floats decay = splat(first->decay[token]);
        floats written[STRIP_PARTS], read[STRIP_PARTS] = {{0}};
        EACH_PART written[p] = load(values + at);
        if (first->strength) {
            floats held[STRIP_PARTS] = {{0}};
            for (int row = 0; row < rows; row++)
                EACH_PART held[p] = fused(load(state + row * CISM_STRIP + at), splat(keys[row]), held[p]);
            EACH_PART written[p] = (written[p] - held[p] * decay) * first->strength[token];
        }
        const int is_last = t + 1 == strip->tokens;
        if (!is_last) {
            prefetch_row(values + strip->stride);
            prefetch(first->decay + token + strip->stride);
            for (int row = 0; row < rows; row += CISM_LANES) {
                prefetch(keys + strip->stride + row);
                prefetch(queries + strip->stride + row);
            }
        }
        for (int row = 0; row < rows; row++) {
            const floats key = splat(keys[row]), query = splat(queries[row]);
            if (is_last) prefetch_row(strip->upcoming + row * CISM_STRIP);
            EACH_PART {
                const floats next = fused(key, written[p], load(state + row * CISM_STRIP + at) * decay);
                store(after + row * CISM_STRIP + at, next);
                read[p] = fused(query, next, read[p]);
            }
        }
        EACH_PART store(values + at, read[p]);
    }
}

/* log(1 + exp(x)). With y = exp(-|x|), log(1 + y) = 2 atanh(y / (2 + y)), whose series falls ninefold a term. */
INLINE floats softplus(floats x) {
    const floats y = exponential(-magnitude(x)), s = y / (y + 2);
    floats series = splat(2.0f / 15);
    UNROLL for (int n = 13; n > 0; n -= 2) series = fused(series, s * s, splat(2.0f / n));
    return fused(series, s, choose(x < 0.0f, splat(0), x));
}

TILE void find_decays(const cism_timing *timing, float *steps, float *decays) {
    for (int i = 0; i < timing->heads; i += WIDTH) {
        floats step = softplus(load(steps + i) + load(timing->step_bias + i));
        step = choose(step < timing->least_step, splat(timing->least_step), step);
        step = choose(step > timing->most_step, splat(timing->most_step), step);
        store(steps + i, step);
        store(decays + i, exponential(-exponential(smaller(load(timing->log_rates + i), splat(80))) * step));
    }
}
