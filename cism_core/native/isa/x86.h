/* The x86 intrinsics, and what this CPU has. The emulation tests put SIMDe in this file's place. */
#ifndef CISM_X86_H
#define CISM_X86_H

#include <cpuid.h>
#include <immintrin.h>

#define X86_TARGET(features) __attribute__((target(features)))
#define X86_HAS(feature) __builtin_cpu_supports(feature)

/* Older compilers can build these instructions, but do not know their name in __builtin_cpu_supports. */
static inline int x86_has_avx_vnni(void) {
    unsigned eax, ebx, ecx, edx;
    return __get_cpuid_count(7, 1, &eax, &ebx, &ecx, &edx) && (eax >> 4 & 1);
}

#endif
