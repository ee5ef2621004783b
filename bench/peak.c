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

// Returns the floating-point operations done. The chains are independent, which hides their latency.
double multiply_add(long steps) {
  volatile Vector unknown = (Vector){0} + 0.5f;
  const Vector factor = unknown, term = unknown;
  Vector chains[kChains];
#pragma GCC unroll 24
  for (int i = 0; i < kChains; ++i) chains[i] = unknown;
  for (long step = 0; step < steps; ++step) {
#pragma GCC unroll 24
    for (int i = 0; i < kChains; ++i) chains[i] = chains[i] * factor + term;
  }
#pragma GCC unroll 24
  for (int i = 0; i < kChains; ++i) unknown = chains[i];
  return 2.0 * kLanes * kChains * steps;
}

#if defined(__AVX512BF16__)
#include <immintrin.h>

// The same on pairs of bfloat16.
double multiply_add_pairs(long steps) {
  volatile Vector unknown = (Vector){0} + 0.5f;
  const __m512bh factor = (__m512bh)unknown;
  Vector chains[kChains];
#pragma GCC unroll 24
  for (int i = 0; i < kChains; ++i) chains[i] = unknown;
  for (long step = 0; step < steps; ++step) {
#pragma GCC unroll 24
    for (int i = 0; i < kChains; ++i) chains[i] = _mm512_dpbf16_ps(chains[i], factor, factor);
  }
#pragma GCC unroll 24
  for (int i = 0; i < kChains; ++i) unknown = chains[i];
  return 4.0 * kLanes * kChains * steps;
}
#endif
