/* Float products: fp32 weights, attention scores and attention values.
 *
 * The instruction set defines FLOAT_PANELS: how many runs of 16 lanes a tile takes beside its 6 rows.
 * Where that is one, a tile of up to 3 rows takes two. */

enum { FLOAT_ROWS = 6, PAIR_ROWS = FLOAT_PANELS > 1 ? 6 : 3, MOST_PANELS = FLOAT_PANELS > 2 ? FLOAT_PANELS : 2 };
enum { FLOAT_PARTS = MOST_PANELS * PARTS, BURST = 8, BURST_BYTES = 64 * BURST };

typedef floats float_sums[FLOAT_ROWS][FLOAT_PARTS];

/* sums[row][lane] += inputs[row] * from[lane], over `panels` runs of 16 lanes that lie `offset` bytes in. */
INLINE void accumulate(int rows, int panels, int half, float_sums sums, const float *inputs, size_t stride,
                       const char *const *from, size_t offset) {
    const int parts = panels * PARTS;
    /* Whichever are fewer, the rows or the parts, stay in registers while the others pass. */
    UNROLL for (int outer = 0; outer < (rows < parts ? parts : rows); outer++)
        UNROLL for (int inner = 0; inner < (rows < parts ? rows : parts); inner++) {
            const int r = rows < parts ? inner : outer, p = rows < parts ? outer : inner;
            const char *address = from[p / PARTS] + offset + p % PARTS * WIDTH * (half ? 2 : 4);
            sums[r][p] = fused(splat(inputs[r * stride]), half ? load_halves(address) : load(address), sums[r][p]);
        }
}

/* One of a block's bursts of prefetching. Eight blocks in a row pool theirs, and each burst takes the same
 * `line` of all eight: memory serves eight streams faster than one. The last few take lines of their own. */
INLINE void prefetch_burst(const cism_product *product, unsigned count, unsigned block, size_t burst, size_t line) {
    if (block / BURST < count / BURST) {
        UNROLL for (int i = 0; i < BURST; i++) prefetch(product->upcoming[block / BURST * BURST + i] + 64 * line);
    } else {
        UNROLL for (int i = 0; i < BURST; i++) prefetch(product->upcoming[block] + burst * BURST_BYTES + 64 * i);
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
                       int count, int depth) {
    const size_t stride = product->input_stride, step = CISM_LANES * (half ? 2 : 4);
    const float *inputs = product->inputs + row * stride;
    const char *from[MOST_PANELS];
    UNROLL for (int p = 0; p < panels; p++) from[p] = product->blocks[block + p];
    float_sums sums;
    clear_sums(rows, panels, sums);
    const size_t run = BURST_BYTES / step, bursts = (depth + run - 1) / run;
    for (size_t burst = 0, k = 0; burst < bursts; burst++) {
        if (row == 0) {
            UNROLL for (int p = 0; p < panels; p++)
                prefetch_burst(product, count, block + p, burst, block % BURST * bursts + burst * panels + p);
        }
        const size_t end = k + run < (size_t)depth ? k + run : (size_t)depth;
        for (; k < end; k++) accumulate(rows, panels, half, sums, inputs + k, stride, from, k * step);
    }
    store_sums(rows, panels, sums, product->out + row * product->out_stride + block * CISM_LANES,
               product->out_stride);
}

INLINE void value_tile(int rows, int panels, int half, const cism_product *product, int row, int panel,
                       int positions, int width) {
    const size_t stride = product->input_stride, item = half ? 2 : 4;
    const float *inputs = product->inputs + row * stride;
    float_sums sums;
    clear_sums(rows, panels, sums);
    const size_t step = width * item, each = CISM_LANES * CISM_LANES * item / BURST_BYTES; /* bursts a panel */
    const int count = (positions + CISM_LANES - 1) / CISM_LANES;
    for (int block = 0; block < count; block++, inputs += CISM_LANES, positions -= CISM_LANES) {
        if (row == 0) {
            const size_t line = (panel * BURST + block % BURST * panels) * each;
            UNROLL for (size_t i = 0; i < panels * each; i++)
                prefetch_burst(product, count, block, panel * each + i, line + i);
        }
        const char *from[MOST_PANELS];
        UNROLL for (int p = 0; p < panels; p++) from[p] = product->blocks[block] + (panel + p) * CISM_LANES * item;
        const size_t end = positions < CISM_LANES ? positions : CISM_LANES;
        for (size_t k = 0; k < end; k++) accumulate(rows, panels, half, sums, inputs + k, stride, from, k * step);
    }
    store_sums(rows, panels, sums, product->out + row * product->out_stride + panel * CISM_LANES,
               product->out_stride);
}

/* Covers the product's rows by `count` runs of 16 lanes with the widest tiles that fit. */
#define COVER(tile, half, product, count, ...)                                                                      \
    for (int at = 0; at < count;) {                                                                                 \
        const int left = count - at, pair = left >= 2 && (PAIR_ROWS == FLOAT_ROWS || product->rows <= PAIR_ROWS);   \
        const int panels = FLOAT_PANELS > 2 && left >= FLOAT_PANELS ? FLOAT_PANELS : pair ? 2 : 1;                  \
        for (int row = 0; row < product->rows; row += FLOAT_ROWS) {                                                 \
            const int rows = product->rows - row;                                                                   \
            if (panels > 2) {                                                                                       \
                WITH_COUNT(rows, FLOAT_ROWS, tile, FLOAT_PANELS, half, product, row, at, __VA_ARGS__);              \
            } else if (panels == 2) {                                                                               \
                WITH_COUNT(rows, PAIR_ROWS, tile, 2, half, product, row, at, __VA_ARGS__);                          \
            } else {                                                                                                \
                WITH_COUNT(rows, FLOAT_ROWS, tile, 1, half, product, row, at, __VA_ARGS__);                         \
            }                                                                                                       \
        }                                                                                                           \
        at += panels;                                                                                               \
    }

TILE void multiply_panels(const cism_product *product, int count, int depth) {
    if (product->half) COVER(panel_tile, 1, product, count, count, depth)
    else COVER(panel_tile, 0, product, count, count, depth)
}

TILE void mix_values(const cism_product *product, int positions, int width) {
    const int count = width / CISM_LANES;
    if (product->half) COVER(value_tile, 1, product, count, positions, width)
    else COVER(value_tile, 0, product, count, positions, width)
}
