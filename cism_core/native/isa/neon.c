/* Arm NEON with the dot product extension: Cortex-A55 and A75 on, Graviton 2 on, Apple silicon. */

/* A target that names an architecture replaces the build's own, and GCC then refuses to inline whatever was
 * declared for that, such as a fortified memcpy. So the headers get this file's target too. */
#if defined(__aarch64__) && !defined(__ARM_FEATURE_DOTPROD)
#define CHECKED_AT_RUN_TIME
#ifndef __clang__
#pragma GCC push_options
#pragma GCC target("arch=armv8.2-a+dotprod")
#endif
#endif

#include "tiles.h"

#if defined(__aarch64__) && (!defined(CHECKED_AT_RUN_TIME) || defined(__linux__))
#include <arm_neon.h>

#ifndef CHECKED_AT_RUN_TIME
#define TARGET
#define HAS_DOT_PRODUCT 1
#else
#include <asm/hwcap.h>
#include <sys/auxv.h>
#define TARGET __attribute__((target("arch=armv8.2-a+dotprod")))
#define HAS_DOT_PRODUCT (getauxval(AT_HWCAP) & HWCAP_ASIMDDP)
#endif

#define NAME "neon"
#define WIDTH 4
#include "vectors.h"

enum { CODE_PARTS = 2, CODE_TOKENS = 4, FLOAT_PANELS = 1, KV_ROWS = 4 };

INLINE floats splat(float x) { return vdupq_n_f32(x); }
INLINE floats fused(floats a, floats b, floats c) { return vfmaq_f32(c, a, b); }
INLINE floats larger(floats a, floats b) { return choose(a > b, a, b); }
INLINE floats smaller(floats a, floats b) { return choose(a < b, a, b); }
INLINE int any_above(floats a, floats b) { return vmaxvq_u32(vcgtq_f32(a, b)) != 0; }
INLINE floats load_halves(const void *from) { return vcvt_f32_f16(vreinterpret_f16_u16(vld1_u16(from))); }
INLINE void store_halves(uint16_t *to, floats x) { vst1_u16(to, vreinterpret_u16_f16(vcvt_f16_f32(x))); }

INLINE floats load_bytes(const uint8_t *from) {
    const uint8x8_t bytes = vreinterpret_u8_s32(vdup_n_s32(load_int(from)));
    return vcvtq_f32_u32(vmovl_u16(vget_low_u16(vmovl_u8(bytes))));
}

INLINE void store_bytes(void *to, ints x) {
    const int16x4_t shorts = vmovn_s32(x);
    const int32_t four = vget_lane_s32(vreinterpret_s32_s8(vmovn_s16(vcombine_s16(shorts, shorts))), 0);
    memcpy(to, &four, sizeof four);
}

INLINE void store_four(uint8_t *to, const ints x[4]) {
    UNROLL for (int i = 0; i < 4; i++) store_bytes(to + i * WIDTH, x[i]);
}

/* sdot takes only signed bytes, and u is (u - 128) - -128. */
INLINE ints add_eights(ints sum, words u, ints s, words v, ints t) {
    const int8x16_t top = vdupq_n_s8(-128);
    sum -= vdotq_s32(vdotq_s32(vdupq_n_s32(0), top, (int8x16_t)s), top, (int8x16_t)t);
    return vdotq_s32(vdotq_s32(sum, (int8x16_t)u ^ top, (int8x16_t)s), (int8x16_t)v ^ top, (int8x16_t)t);
}

enum { LANE_PRODUCTS = 4 };

INLINE ints add_bare_products(ints sum, ints x) { return vdotq_s32(sum, (int8x16_t)sum, (int8x16_t)x); }

/* Register r of a group's weights as signed bytes, which is what sdot takes. */
INLINE int8x16_t signed_weights(int format, const uint8_t *codes, size_t plane_stride, int r) {
    codes += cism_code_offset(format, plane_stride, format == CISM_INT8 ? r : r % 4, 0);
    if (format == CISM_INT8) return (int8x16_t)(vld1q_u8(codes) ^ 0x80);
    const uint8x16_t nibbles = r < 4 ? vld1q_u8(codes) & 15 : vld1q_u8(codes) >> 4;
    return (int8x16_t)(format == CISM_FP4 ? vqtbl1q_u8(vld1q_u8(CISM_FP4_LEVELS), nibbles) : nibbles);
}

INLINE void group_products(int tokens, int format, const uint8_t *codes, size_t plane_stride,
                           const cism_group *inputs, floats x[CODE_PARTS][CODE_TOKENS]) {
    UNROLL for (int p = 0; p < CODE_PARTS; p++)
        UNROLL for (int t = 0; t < tokens; t++) {
            int32x4_t dot = vdupq_n_s32(0);
            UNROLL for (int r = 0; r < 8; r += 4) {
                const int8x16_t sixteen = vld1q_s8(inputs[t].codes + 4 * r);
                dot = vdotq_laneq_s32(dot, signed_weights(format, codes + 16 * p, plane_stride, r), sixteen, 0);
                dot = vdotq_laneq_s32(dot, signed_weights(format, codes + 16 * p, plane_stride, r + 1), sixteen, 1);
                dot = vdotq_laneq_s32(dot, signed_weights(format, codes + 16 * p, plane_stride, r + 2), sixteen, 2);
                dot = vdotq_laneq_s32(dot, signed_weights(format, codes + 16 * p, plane_stride, r + 3), sixteen, 3);
            }
            x[p][t] = vcvtq_f32_s32(dot) * inputs[t].scale;
        }
}

#include "table.h"

#if defined(CHECKED_AT_RUN_TIME) && !defined(__clang__)
#pragma GCC pop_options
#endif

const cism_tiles *cism_neon(void) { return HAS_DOT_PRODUCT ? &table : NULL; }
#else
const cism_tiles *cism_neon(void) { return NULL; }
#endif
