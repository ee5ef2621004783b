// What cpu/vector/activations.h computes with. On a GPU the lanes are threads, so Floats is one float.
#pragma once

#include <cuda_runtime.h>
#include <float.h>
#include <math.h>
#include <string.h>

#include "cpu/types.h"

#define JAXOPS_ISA gpu
#define JAXOPS_INLINE __device__ inline __attribute__((always_inline))

namespace jaxops::gpu {

using Floats = float;

template <typename To, typename From>
JAXOPS_INLINE To BitCast(From from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  memcpy(static_cast<void*>(&to), &from, sizeof to);
  return to;
}

JAXOPS_INLINE float Fma(float x, float y, float z) { return fmaf(x, y, z); }
JAXOPS_INLINE float Abs(float x) { return fabsf(x); }
// Both are NaN if y is, unlike fminf and fmaxf.
JAXOPS_INLINE float Min(float x, float y) { return x < y ? x : y; }
JAXOPS_INLINE float Max(float x, float y) { return x > y ? x : y; }
JAXOPS_INLINE float IfPositive(float test, float yes, float no) { return test > 0 ? yes : no; }
JAXOPS_INLINE float LowBitsAsExponent(float x) { return BitCast<float>(BitCast<std::uint32_t>(x) << 23); }

// One Newton step from the hardware's reciprocal. x / y would add a branch for extreme divisors, which
// stops a thread's eight elements from overlapping.
JAXOPS_INLINE float Quotient(float x, float y) {
  float reciprocal;
#ifdef __CUDA_ARCH__
  asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(reciprocal) : "f"(y));
#else
  reciprocal = nextafterf(1 / y, 0);  // The instruction may be off by this much.
#endif
  const float estimate = x * reciprocal;
  return Fma(Fma(-fminf(y, FLT_MAX), estimate, x), reciprocal, estimate);  // Infinity gives 0.
}

}  // namespace jaxops::gpu
