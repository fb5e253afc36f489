/* AVX2 with FMA: Intel from Haswell, AMD from Zen. */
#include "tiles.h"

#ifdef __x86_64__
#include "x86.h"

#define NAME "avx2"
#define TARGET X86_TARGET("avx2,fma,f16c")
#include "x86_256.h"

enum { CODE_PARTS = 1, CODE_TOKENS = 4 };

/* Holds a value in a register. GCC would otherwise reorder the additions and spill every product. */
#define PIN(x) __asm__ volatile("" : "+x"(x))

INLINE __m256i add_products(__m256i sum, int first, words nibbles, const int8_t *four) {
    const __m256i products = _mm256_maddubs_epi16((__m256i)nibbles, _mm256_set1_epi32(load_int(four)));
    sum = first ? products : _mm256_add_epi16(sum, products);
    PIN(sum);
    return sum;
}

/* Whole bytes would saturate maddubs, so each nibble gets a sum of its own. That fits in 16 bits for a
 * group: at most 16 * 15 * 127, or 8 * 24 * 127 for E2M1. */
INLINE void group_products(int tokens, int format, const uint8_t *codes, size_t plane_stride,
                           const cism_group *inputs, floats x[CODE_PARTS][CODE_TOKENS]) {
    __m256i lows[CODE_TOKENS] = {{0}}, highs[CODE_TOKENS] = {{0}};
    const int registers = format == CISM_INT8 ? 8 : 4;
    UNROLL for (int r = 0; r < registers; r++) {
        const words both = (words)load(codes + cism_code_offset(format, plane_stride, r, 0));
        words low = both & 0x0F0F0F0F, high = (both >> 4) & 0x0F0F0F0F;
        if (format == CISM_FP4) {
            low = look_up_fp4(low);
            high = look_up_fp4(high);
        }
        UNROLL for (int t = 0; t < tokens; t++) {
            const int8_t *four = inputs[t].codes + 4 * r;
            lows[t] = add_products(lows[t], r == 0, low, four);
            highs[t] = add_products(highs[t], r == 0, high, format == CISM_INT8 ? four : four + 16);
        }
    }
    const __m256i ones = _mm256_set1_epi16(1), high_place = _mm256_set1_epi16(format == CISM_INT8 ? 16 : 1);
    UNROLL for (int t = 0; t < tokens; t++) {
        ints dot = format == CISM_INT4
                       ? (ints)_mm256_madd_epi16(_mm256_add_epi16(lows[t], highs[t]), ones)
                       : (ints)_mm256_madd_epi16(lows[t], ones) + (ints)_mm256_madd_epi16(highs[t], high_place);
        dot += format == CISM_INT8 ? inputs[t].start : CISM_ROUNDER_BITS;
        x[0][t] = fused((floats)dot, splat(inputs[t].scale), splat(inputs[t].unround));
    }
}

#define BATCH_TILES "avx2_batch.h"
#include "table.h"

const cism_tiles *cism_avx2(void) { return X86_HAS("avx2") && X86_HAS("fma") ? &table : NULL; }
#else
const cism_tiles *cism_avx2(void) { return NULL; }
#endif
