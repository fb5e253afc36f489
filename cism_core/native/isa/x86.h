/* The x86 intrinsics. With CISM_EMULATE they are SIMDe's, so that any CPU can check any of the tiles. */
#ifdef CISM_EMULATE
#define SIMDE_ENABLE_NATIVE_ALIASES
#include <simde/x86/avx512.h>
#include <simde/x86/f16c.h>
#include <simde/x86/fma.h>
#define X86_TARGET(features)
#define X86_HAS(feature) 1
#define x86_has_avx_vnni() 1
#else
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
