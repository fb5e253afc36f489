/* Quantised weights times quantised activations, around an instruction set's integer product.
 *
 * The instruction set defines CODE_PARTS and CODE_TOKENS, the registers of rows and the tokens that
 * it takes at once, and group_products: x[part][token] = (float)dot * scale for one group. */

INLINE void code_tile(int tokens, int format, int first_part, const uint8_t *panels, int groups,
                      const cism_group *inputs, float *out, size_t out_stride, const uint8_t *upcoming) {
    const size_t panel_bytes = cism_panel_bytes(format, groups);
    const uint8_t *row_scales[CODE_PARTS], *scales[CODE_PARTS], *codes[CODE_PARTS];
    floats sums[CODE_PARTS][CODE_TOKENS];
    UNROLL for (int p = 0; p < CODE_PARTS; p++) {
        const uint8_t *panel = panels + (first_part + p) / PARTS * panel_bytes;
        const int lane = (first_part + p) % PARTS * WIDTH;
        row_scales[p] = panel + 4 * lane;
        scales[p] = panel + 64 + lane;
        codes[p] = panel + cism_header_bytes(format, groups) + 4 * lane;
        UNROLL for (int t = 0; t < tokens; t++) sums[p][t] = splat(0);
    }
    for (int g = 0; g < groups; g++, inputs += CISM_TOKEN_TILE) {
        if (upcoming) {
            /* Each pass over the two panels prefetches its own share of the next two. */
            UNROLL for (int p = 0; p < CODE_PARTS; p++)
                if ((first_part + p) % PARTS == 0)
                    prefetch_group(format, upcoming + (first_part + p) / PARTS * panel_bytes, g);
        }
        floats x[CODE_PARTS][CODE_TOKENS];
        group_products(tokens, format, codes, inputs, x);
        UNROLL for (int p = 0; p < CODE_PARTS; p++) {
            UNROLL for (int t = 0; t < tokens; t++)
                sums[p][t] = add_group(format, sums[p][t], x[p][t], scales[p], inputs + t);
            scales[p] += cism_scale_bytes(format);
            codes[p] += cism_code_bytes(format);
        }
    }
    UNROLL for (int p = 0; p < CODE_PARTS; p++)
        UNROLL for (int t = 0; t < tokens; t++)
            store(out + t * out_stride + (first_part + p) * WIDTH, sums[p][t] * load(row_scales[p]));
}

INLINE void code_tiles(int format, const uint8_t *panels, int groups, const cism_group *inputs, int tokens,
                       float *out, size_t out_stride, const uint8_t *upcoming) {
    for (int part = 0; part < 2 * PARTS; part += CODE_PARTS)
        for (int t = 0; t < tokens; t += CODE_TOKENS) {
            WITH_COUNT(tokens - t, CODE_TOKENS, code_tile, format, part, panels, groups, inputs + t,
                       out + t * out_stride, out_stride, t ? NULL : upcoming);
        }
}

TILE void multiply_codes(int format, const uint8_t *panels, int groups, const cism_group *inputs, int tokens,
                         float *out, size_t out_stride, const uint8_t *upcoming) {
    WITH_FORMAT(format, code_tiles, panels, groups, inputs, tokens, out, out_stride, upcoming);
}
