/* Bounded codes: 8-bit weights and activations, scaled so that half a group's products sum in 16 bits.
 *
 * A group's halves are its columns 0, 1, 4, 5, ... and 2, 3, 6, 7, ..., as x86 pairs them. The codes of a half
 * have a length of at most 181, so the product of two halves is at most 181 * 181 < 2^15. And two neighbouring
 * activations add up to at most 128, so their products with two unsigned bytes cannot saturate.
 *
 * They are ordinary codes too: any tile gives the same bits for them, and madd_bounded.h gives them sooner. */

#define BOUNDED_LENGTH 179.0f /* before rounding, which adds at most 2 to the length of 16 codes */

typedef float four_floats __attribute__((vector_size(16)));

INLINE ints larger_ints(ints a, ints b) { return (ints)choose(a > b, (floats)a, (floats)b); }

/* The sum or the largest of a register's lanes. Integers give the same in any order. */
INLINE int32_t fold_lanes(ints x, int largest) {
    UNROLL for (int half = WIDTH / 2; half; half /= 2) {
        ints other;
        UNROLL for (int i = 0; i < WIDTH; i++) other[i] = x[i ^ half];
        x = largest ? larger_ints(x, other) : (ints)((words)x + (words)other);
    }
    return x[0];
}

INLINE floats square_roots(floats x) {
    UNROLL for (int i = 0; i < WIDTH; i++) x[i] = __builtin_sqrtf(x[i]);
    return x;
}

/* The least scale that bounds a group of weights, in each lane's row, given the scale that spans it. */
INLINE floats bounding_scale(const floats *weights, floats spanning) {
    const floats inverse = choose(spanning > 1e-30f, 1 / spanning, splat(0));
    floats squares[2] = {splat(0), splat(0)};
    for (int k = 0; k < CISM_GROUP; k++) squares[k / 2 % 2] += (weights[k] * inverse) * (weights[k] * inverse);
    return spanning * larger(square_roots(larger(squares[0], squares[1])) / BOUNDED_LENGTH, splat(1));
}

/* The bits of the least scale that bounds a group of activations. Compared as integers, a NaN is the largest. */
INLINE int32_t bounding_scale_bits(const float *x) {
    ints peaks = {0};
    UNROLL for (int i = 0; i < CISM_GROUP; i += WIDTH) {
        const floats own = load(x + i);
        floats neighbours;
        UNROLL for (int lane = 0; lane < WIDTH; lane++) neighbours[lane] = own[lane ^ 1];
        peaks = larger_ints(peaks, larger_ints((ints)magnitude(own), (ints)magnitude(own + neighbours)));
    }
    four_floats squares = {0}; /* four lanes at any WIDTH, so that the order of the sums is fixed */
    UNROLL for (int i = 0; i < CISM_GROUP; i += 4) {
        four_floats four;
        memcpy(&four, x + i, sizeof four);
        squares += four * four;
    }
    const float first = squares[0] + squares[1], second = squares[2] + squares[3];
    union { int32_t bits; float value; } by_peak = {fold_lanes(peaks, 1)}, by_length;
    by_peak.value *= 1.0f / 127;
    by_length.value = __builtin_sqrtf(first > second ? first : second) * (1 / BOUNDED_LENGTH);
    return by_length.value > by_peak.value ? by_length.bits : by_peak.bits;
}

TILE void quantise_bounded(const float *x, int groups, cism_group *out) {
    for (int g = 0; g < groups; g++, x += CISM_GROUP, out += CISM_TOKEN_TILE) {
        union { int32_t bits; float value; } scale = {bounding_scale_bits(x) & ~3};
        const float inverse = scale.value > 1e-17f ? 1 / scale.value : 0; /* below that, squares underflow */
        const words totals = round_group(x, inverse, out);
        words second_half;
        UNROLL for (int lane = 0; lane < WIDTH; lane++) second_half[lane] = lane & 2 ? ~0u : 0;
        const uint32_t total = fold_lanes((ints)totals, 0), second = fold_lanes((ints)(totals & second_half), 0);
        out->scale = scale.value;
        out->unround = -CISM_ROUNDER * scale.value;
        out->start = (int32_t)(CISM_ROUNDER_BITS - 128 * total);
        out->half_starts = (-128 * (total - second) & 0xFFFF) | -128 * second << 16;
    }
}
