// Multiply-adds on registers alone, in the widest vectors that this CPU has. limits.py compiles it.
#if defined(__AVX512F__)
enum { kLanes = 16, kChains = 24 };
#elif defined(__AVX__)
enum { kLanes = 8, kChains = 12 };
#elif defined(__aarch64__)
enum { kLanes = 4, kChains = 24 };
#else
enum { kLanes = 4, kChains = 12 };
#endif

typedef float Vector __attribute__((vector_size(4 * kLanes)));

// Returns the lanes that went through `update`. The chains are independent, which hides their latency.
static inline __attribute__((always_inline)) double run_chains(Vector (*update)(Vector, Vector), long steps) {
  volatile Vector unknown = (Vector){0} + 0.5f;
  const Vector operand = unknown;
  Vector chains[kChains];
#pragma GCC unroll 24
  for (int i = 0; i < kChains; ++i) chains[i] = unknown;
  for (long step = 0; step < steps; ++step) {
#pragma GCC unroll 24
    for (int i = 0; i < kChains; ++i) chains[i] = update(chains[i], operand);
  }
#pragma GCC unroll 24
  for (int i = 0; i < kChains; ++i) unknown = chains[i];
  return (double)kLanes * kChains * steps;
}

static Vector on_floats(Vector chain, Vector x) { return chain * x + x; }

// Returns the floating-point operations done.
double multiply_add(long steps) { return 2 * run_chains(on_floats, steps); }

#if defined(__AVX512BF16__)
#include <immintrin.h>

static Vector on_pairs(Vector chain, Vector x) { return _mm512_dpbf16_ps(chain, (__m512bh)x, (__m512bh)x); }

// The same on pairs of bfloat16.
double multiply_add_pairs(long steps) { return 4 * run_chains(on_pairs, steps); }
#endif

#if defined(__AVX512VNNI__)
#include <immintrin.h>

static Vector on_quads(Vector chain, Vector x) {
  return (Vector)_mm512_dpbusd_epi32((__m512i)chain, (__m512i)x, (__m512i)x);
}

// The same on four int8.
double multiply_add_quads(long steps) { return 8 * run_chains(on_quads, steps); }
#endif
