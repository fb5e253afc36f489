/* Quantising weights, and turning them back into floats. Lanes are rows, so each row is fitted alone. */

/* A group's scale and zero bytes, and the weighted squared error that they leave. */
typedef struct {
    floats scale, zero, error;
} fit;

INLINE float top_level(int format) { return format == CISM_INT8 ? 255 : format == CISM_INT4 ? 15 : 24; }

INLINE float zero_unit(int format) { return format == CISM_INT8 ? 1 : format == CISM_INT4 ? 0.0625f : 0.125f; }

INLINE floats nearest_level(int format, floats x) {
    x = clamp(x, 0, top_level(format));
    if (format != CISM_FP4) return nearest(x);
    /* E2M1's levels lie 1, 2 and then 4 apart. A larger rounder has a coarser last place. */
    const floats centred = x - 12, size = magnitude(centred);
    const floats rounder = choose(size < 4.0f, splat(CISM_ROUNDER),
                                  choose(size < 8.0f, splat(2 * CISM_ROUNDER), splat(4 * CISM_ROUNDER)));
    return (centred + rounder) - rounder + 12;
}

/* Rounds a scale and zero point to their bytes, and keeps them if they beat the best so far. */
INLINE void try_fit(int format, const floats *weights, const float *importance, floats scale, floats zero,
                    fit *best) {
    scale = nearest(clamp(scale, 1, 255));
    zero = nearest(clamp(zero / zero_unit(format), 0, 255));
    const floats inverse = 1 / scale, origin = zero * zero_unit(format);
    floats error = splat(0);
    for (int k = 0; k < CISM_GROUP; k++) {
        const floats exact = weights[k] * inverse + origin, miss = nearest_level(format, exact) - exact;
        error += miss * miss * importance[k];
    }
    error *= scale * scale;
    const ints better = error < best->error;
    best->scale = choose(better, scale, best->scale);
    best->zero = choose(better, zero, best->zero);
    best->error = choose(better, error, best->error);
}

/* Takes the levels that a guessed grid gives, and tries the grid that suits them best by least squares. */
INLINE void refit(int format, const floats *weights, const float *importance, floats scale, floats zero,
                  fit *best) {
    const floats inverse = 1 / scale;
    floats levels[CISM_GROUP], level_mean = splat(0), weight_mean = splat(0);
    float total = 0;
    for (int k = 0; k < CISM_GROUP; k++) {
        levels[k] = nearest_level(format, weights[k] * inverse + zero);
        level_mean += levels[k] * importance[k];
        weight_mean += weights[k] * importance[k];
        total += importance[k];
    }
    level_mean /= total;
    weight_mean /= total;
    floats variance = splat(0), covariance = splat(0);
    for (int k = 0; k < CISM_GROUP; k++) {
        const floats spread = levels[k] - level_mean, weighted = spread * importance[k];
        variance += weighted * spread;
        covariance += weighted * (weights[k] - weight_mean);
    }
    scale = nearest(clamp(choose(variance > 0.0f, covariance / variance, scale), 1, 255));
    try_fit(format, weights, importance, scale, level_mean - weight_mean / scale, best);
}

/* The scale at which the levels just span a group and zero. Gives the group's low end too. */
INLINE floats spanning_scale(int format, const floats *weights, floats *low) {
    floats high = *low = splat(0);
    for (int k = 0; k < CISM_GROUP; k++) {
        *low = smaller(weights[k], *low);
        high = larger(weights[k], high);
    }
    return format == CISM_INT8 ? larger(high, -*low) / 127 : (high - *low) / top_level(format);
}

INLINE fit fit_group(int format, const floats *weights, const float *importance) {
    floats low;
    const floats spanning = larger(spanning_scale(format, weights, &low), splat(1));
    fit best = {splat(1), splat(0), splat(INFINITY)};
    if (format == CISM_INT8) {
        for (int i = 0; i < 4; i++) try_fit(format, weights, importance, spanning + (i + 0.5f), splat(128), &best);
        return best;
    }
    /* Grids from a little wider than the group to well inside it, each at several alignments. */
    const float top = top_level(format);
    const floats middle = low + spanning * (top / 2);
    for (int i = -2; i < 8; i++)
        for (int j = -2; j <= 2; j++) {
            const floats scale = spanning * (1 - 0.035f * i);
            refit(format, weights, importance, scale, top * (0.5f + j / 45.0f) - middle / scale, &best);
        }
    refit(format, weights, importance, best.scale, best.zero * zero_unit(format), &best);
    return best;
}

INLINE words level_code(int format, floats level) {
    if (format != CISM_FP4) return (words)to_ints(level);
    ints code = {0};
    for (int c = 15; c >= 0; c--) {
        const ints match = level == (float)CISM_FP4_LEVELS[c];
        code = (match & c) | (~match & code);
    }
    return (words)code;
}

INLINE floats code_level(int format, words code) {
    if (format != CISM_FP4) return to_floats((ints)code);
    const floats step = to_floats((ints)(code & 7));
    const floats size = choose(step > 6.0f, splat(12), larger(step, step + step - 4));
    return 12 + (floats)((words)size ^ (code >> 3 << 31));
}

/* Where column k of a group lies: its register of codes, and its bit in each lane. */
INLINE int code_register(int format, int k) { return (format == CISM_INT8 ? k : k % 16) / 4; }

INLINE int code_shift(int format, int k) { return k % 4 * 8 + (format == CISM_INT8 ? 0 : k / 16 * 4); }

INLINE void load_group(const float *panel, int group, floats times, floats *weights) {
    for (int k = 0; k < CISM_GROUP; k++) weights[k] = load(panel + (group * CISM_GROUP + k) * CISM_LANES) * times;
}

INLINE void pack_panel(int format, const float *panel, int groups, const float *importance, uint8_t *out) {
    memset(out, 0, cism_header_bytes(format, groups));
    for (int lane = 0; lane < CISM_LANES; lane += WIDTH) {
        floats weights[CISM_GROUP], low, widest = splat(0);
        for (int g = 0; g < groups; g++) {
            load_group(panel + lane, g, splat(1), weights);
            widest = larger(spanning_scale(format, weights, &low), widest);
        }
        const floats row_scale = widest / 250; /* leaves the widest group a little room to grow */
        const floats inverse = choose(row_scale > 1e-30f, 1 / row_scale, splat(0));
        store(out + 4 * lane, row_scale);
        for (int g = 0; g < groups; g++) {
            load_group(panel + lane, g, inverse, weights);
            const fit best = fit_group(format, weights, importance + g * CISM_GROUP);
            uint8_t *scales = out + 64 + g * cism_scale_bytes(format) + lane;
            store_bytes(scales, to_ints(best.scale));
            if (format != CISM_INT8) store_bytes(scales + CISM_LANES, to_ints(best.zero));
            words registers[8] = {{0}};
            for (int k = 0; k < CISM_GROUP; k++) {
                const floats exact = weights[k] * (1 / best.scale) + best.zero * zero_unit(format);
                registers[code_register(format, k)] |= level_code(format, nearest_level(format, exact))
                                                       << code_shift(format, k);
            }
            uint8_t *codes = out + cism_header_bytes(format, groups) + g * cism_code_bytes(format) + 4 * lane;
            for (size_t r = 0; r < cism_code_bytes(format) / 64; r++) store(codes + 64 * r, (floats)registers[r]);
        }
    }
}

INLINE void unpack_panel(int format, const uint8_t *panel, int groups, float *out) {
    for (int g = 0; g < groups; g++)
        for (int lane = 0; lane < CISM_LANES; lane += WIDTH) {
            const uint8_t *scales = panel + 64 + g * cism_scale_bytes(format) + lane;
            const uint8_t *codes = panel + cism_header_bytes(format, groups) + g * cism_code_bytes(format);
            const floats scale = load(panel + 4 * lane) * load_bytes(scales);
            const floats origin =
                format == CISM_INT8 ? splat(128) : load_bytes(scales + CISM_LANES) * zero_unit(format);
            _Pragma("GCC unroll 32") for (int k = 0; k < CISM_GROUP; k++) {
                const words all = (words)load(codes + 64 * code_register(format, k) + 4 * lane);
                const words code = (all >> code_shift(format, k)) & (format == CISM_INT8 ? 255u : 15u);
                store(out + (g * CISM_GROUP + k) * CISM_LANES + lane, (code_level(format, code) - origin) * scale);
            }
        }
}

TILE void pack(int format, const float *panel, int groups, const float *importance, uint8_t *out) {
    WITH_FORMAT(format, pack_panel, panel, groups, importance, out);
}

TILE void unpack(int format, const uint8_t *panel, int groups, float *out) {
    WITH_FORMAT(format, unpack_panel, panel, groups, out);
}
