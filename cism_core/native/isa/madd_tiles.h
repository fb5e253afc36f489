/* Chooses the tile for a format and a number of tokens, on x86 without VNNI. All give the same bits. */
#include "madd_batch.h"
#include "madd_bytes.h"

enum { LEAST_BATCH = 24 }; /* tokens from which batch_tile repays its unpacking */

INLINE void multiply_nibbles(int format, const cism_unit *unit, const cism_group *inputs, int tokens, float *out,
                             size_t out_stride) {
    const int batch = tokens < LEAST_BATCH ? 0 : tokens - tokens % CISM_TOKEN_TILE;
    if (batch) batch_tile(format, unit, inputs, batch, out, out_stride);
    if (batch < tokens)
        code_passes(format, unit, inputs + batch * unit->groups, tokens - batch, out + batch * out_stride, out_stride);
}

TILE void multiply_codes(const cism_unit *unit, cism_codes inputs, int tokens, float *out, size_t out_stride) {
    if (unit->format == CISM_INT8) multiply_bytes(unit, inputs.splits, tokens, out, out_stride);
    else if (unit->format == CISM_INT4) multiply_nibbles(CISM_INT4, unit, inputs.groups, tokens, out, out_stride);
    else multiply_nibbles(CISM_FP4, unit, inputs.groups, tokens, out, out_stride);
}
