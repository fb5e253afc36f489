/* Float products: fp32 weights, attention scores and attention values.
 *
 * The instruction set defines FLOAT_PANELS: how many runs of 16 lanes a tile takes beside its 6 rows. */

enum { FLOAT_ROWS = 6, FLOAT_PARTS = FLOAT_PANELS * PARTS };

typedef floats float_sums[FLOAT_ROWS][FLOAT_PARTS];

/* sums[row][lane] += inputs[row] * from[lane], over `panels` runs of 16 lanes that lie `offset` bytes in. */
INLINE void accumulate(int rows, int panels, int half, float_sums sums, const float *inputs, size_t stride,
                       const char *const *from, size_t offset) {
    floats lanes[FLOAT_PARTS];
    UNROLL for (int p = 0; p < panels * PARTS; p++) {
        const char *address = from[p / PARTS] + offset + p % PARTS * WIDTH * (half ? 2 : 4);
        lanes[p] = half ? load_halves(address) : load(address);
    }
    UNROLL for (int r = 0; r < rows; r++) {
        const floats input = splat(inputs[r * stride]);
        UNROLL for (int p = 0; p < panels * PARTS; p++) sums[r][p] = fused(input, lanes[p], sums[r][p]);
    }
}

INLINE void clear_sums(int rows, int panels, float_sums sums) {
    UNROLL for (int r = 0; r < rows; r++)
        UNROLL for (int p = 0; p < panels * PARTS; p++) sums[r][p] = splat(0);
}

INLINE void store_sums(int rows, int panels, float_sums sums, float *out, size_t stride) {
    UNROLL for (int r = 0; r < rows; r++)
        UNROLL for (int p = 0; p < panels * PARTS; p++) store(out + r * stride + p * WIDTH, sums[r][p]);
}

INLINE void panel_tile(int rows, int panels, int half, const cism_product *product, int row, int block,
                       int depth) {
    const size_t stride = product->input_stride, step = CISM_LANES * (half ? 2 : 4);
    const float *inputs = product->inputs + row * stride;
    const char *from[FLOAT_PANELS];
    UNROLL for (int p = 0; p < panels; p++) from[p] = product->blocks[block + p];
    float_sums sums;
    clear_sums(rows, panels, sums);
    for (int k = 0; k < depth; k++) {
        if (row == 0 && k * step % 64 == 0) {
            UNROLL for (int p = 0; p < panels; p++) prefetch(product->upcoming[block + p] + k * step);
        }
        accumulate(rows, panels, half, sums, inputs + k, stride, from, k * step);
    }
    store_sums(rows, panels, sums, product->out + row * product->out_stride + block * CISM_LANES,
               product->out_stride);
}

INLINE void value_tile(int rows, int panels, int half, const cism_product *product, int row, int panel,
                       int positions, int width) {
    const size_t stride = product->input_stride, item = half ? 2 : 4, skip = panel * CISM_LANES * item;
    const float *inputs = product->inputs + row * stride;
    float_sums sums;
    clear_sums(rows, panels, sums);
    for (int first = 0; first < positions; first += CISM_LANES) {
        const char *upcoming = product->upcoming[first / CISM_LANES] + skip;
        const char *from[FLOAT_PANELS];
        UNROLL for (int p = 0; p < panels; p++)
            from[p] = product->blocks[first / CISM_LANES] + skip + p * CISM_LANES * item;
        const int count = positions - first < CISM_LANES ? positions - first : CISM_LANES;
        for (int k = 0; k < count; k++) {
            if (row == 0) {
                UNROLL for (size_t line = 0; line < panels * CISM_LANES * item; line += 64)
                    prefetch(upcoming + k * width * item + line);
            }
            accumulate(rows, panels, half, sums, inputs + first + k, stride, from, k * width * item);
        }
    }
    store_sums(rows, panels, sums, product->out + row * product->out_stride + panel * CISM_LANES,
               product->out_stride);
}

/* Covers the product's rows by `count` runs of 16 lanes with the widest tiles that fit. */
#define COVER(tile, half, product, count, ...)                                                               \
    for (int at = 0; at < count;) {                                                                          \
        const int left = count - at, panels = left >= FLOAT_PANELS ? FLOAT_PANELS : left >= 2 ? 2 : 1;       \
        for (int row = 0; row < product->rows; row += FLOAT_ROWS) {                                          \
            const int rows = product->rows - row;                                                            \
            if (panels == FLOAT_PANELS) {                                                                    \
                WITH_COUNT(rows, FLOAT_ROWS, tile, FLOAT_PANELS, half, product, row, at, __VA_ARGS__);       \
            } else if (FLOAT_PANELS > 2 && panels == 2) {                                                    \
                WITH_COUNT(rows, FLOAT_ROWS, tile, 2, half, product, row, at, __VA_ARGS__);                  \
            } else {                                                                                         \
                WITH_COUNT(rows, FLOAT_ROWS, tile, 1, half, product, row, at, __VA_ARGS__);                  \
            }                                                                                                \
        }                                                                                                    \
        at += panels;                                                                                        \
    }

TILE void multiply_panels(const cism_product *product, int count, int depth) {
    if (product->half) COVER(panel_tile, 1, product, count, depth)
    else COVER(panel_tile, 0, product, count, depth)
}

TILE void mix_values(const cism_product *product, int positions, int width) {
    const int count = width / CISM_LANES;
    if (product->half) COVER(value_tile, 1, product, count, positions, width)
    else COVER(value_tile, 0, product, count, positions, width)
}
