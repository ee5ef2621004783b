// What softmaxes and other reductions along a row are made of.
#pragma once

#include "cpu/vector/activations.h"
#include "cpu/vector/rows.h"

namespace jaxops::JAXOPS_ISA {

inline constexpr float kInfinity = __builtin_inff();

// For x <= 0.
JAXOPS_INLINE Floats Exp(const Floats& x) { return Exp2(Max(-88.0f, x), kLog2E); }

JAXOPS_INLINE Floats Tanh(const Floats& x) {
  const Floats size = Abs(x), decay = Exp(size * -2.0f), far = (1.0f - decay) / (1.0f + decay);
  // Near 0 that difference cancels, and the Taylor series is within 1e-7.
  const Floats near =
      x * Polynomial(x * x, 1.0f, -1.0f / 3, 2.0f / 15, -17.0f / 315, 62.0f / 2835, -1382.0f / 155925);
  return IfPositive(0.4f - size, near, IfPositive(x, far, -far));
}

// 0, 1, 2, ...
JAXOPS_INLINE Floats LaneNumbers() {
  float numbers[kWidth];
  for (int i = 0; i < kWidth; ++i) numbers[i] = static_cast<float>(i);
  return Load(numbers);
}

// With `padding` in the lanes that are out of bounds.
template <typename Lanes>
JAXOPS_INLINE Floats Padded(const Floats& x, Lanes, float) {
  return x;
}
JAXOPS_INLINE Floats Padded(const Floats& x, Partial lanes, float padding) {
  return IfPositive(static_cast<float>(lanes.count) - LaneNumbers(), x, padding);
}

// `combine` takes registers of any width, and floats.
template <typename Combine>
JAXOPS_INLINE float Fold(const Floats& x, Combine combine) {
  typedef float Quad __attribute__((vector_size(16)));
  F32 all = x.part[0];
  JAXOPS_UNROLL for (int i = 1; i < kParts; ++i) all = combine(all, x.part[i]);
  Quad quad{all[0], all[1], all[2], all[3]};
  JAXOPS_UNROLL for (int i = 4; i < kLanes; i += 4) {
    quad = combine(quad, Quad{all[i], all[i + 1], all[i + 2], all[i + 3]});
  }
  return combine(combine(quad[0], quad[2]), combine(quad[1], quad[3]));
}

JAXOPS_INLINE float SumOfLanes(const Floats& x) {
  return Fold(x, [](auto a, auto b) JAXOPS_LAMBDA { return a + b; });
}

JAXOPS_INLINE float LargestLane(const Floats& x) {
  return Fold(x, [](auto a, auto b) JAXOPS_LAMBDA { return a > b ? a : b; });
}

}  // namespace jaxops::JAXOPS_ISA
