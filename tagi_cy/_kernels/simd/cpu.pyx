"""Which instruction sets this processor and its operating system can run."""

cdef extern from *:
    """
    #if defined(__GNUC__) && defined(__x86_64__)
        #define has_avx2() (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma"))
        #define has_avx512() (__builtin_cpu_supports("avx512f") \\
            && __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl"))
    #elif defined(_M_X64)
        #include <windows.h>
        #define has_avx2() IsProcessorFeaturePresent(PF_AVX2_INSTRUCTIONS_AVAILABLE)
        #define has_avx512() IsProcessorFeaturePresent(PF_AVX512F_INSTRUCTIONS_AVAILABLE)
    #else
        #define has_avx2() 0
        #define has_avx512() 0
    #endif
    """
    bint has_avx2()
    bint has_avx512()


def instruction_sets():
    """The variants that can run here, slowest first."""
    return ("baseline", "avx2", "avx512")[:1 + has_avx2() + (has_avx2() and has_avx512())]
