// The softmax, as a product writes its logits back and as the next ones are about to pack their gradient.
#pragma once

#include "cpu/cross_entropy/kernels.h"
#include "cpu/vector/activations.h"
#include "cpu/vector/rows.h"

namespace jaxops::JAXOPS_ISA {
namespace cross_entropy {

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

JAXOPS_INLINE Floats Padded(const Floats& x, Whole, float) { return x; }
JAXOPS_INLINE Floats Padded(const Floats& x, Partial lanes, float padding) {
  return IfPositive(static_cast<float>(lanes.count) - LaneNumbers(), x, padding);
}

template <typename Combine>
JAXOPS_INLINE float Fold(const Floats& x, Combine combine) {
  float lanes[kWidth];
  Store(lanes, x);
  JAXOPS_UNROLL for (int half = kWidth / 2; half; half /= 2) {
    for (int i = 0; i < half; ++i) lanes[i] = combine(lanes[i], lanes[i + half]);
  }
  return lanes[0];
}

JAXOPS_INLINE float Sum(const Floats& x) {
  return Fold(x, [](float a, float b) JAXOPS_LAMBDA { return a + b; });
}

inline Index FirstLargest(const float* logits, Index count, float largest, bool has_nan) {
  for (Index i = 0; has_nan && i < count; ++i) {
    if (logits[i] != logits[i]) return i;
  }
  for (Index i = 0; i < count; ++i) {
    if (logits[i] == largest) return i;
  }
  return 0;
}

inline void TallyStrip(const Head& shared, const float* sums, Index stride, Block strip,
                       const std::uint32_t* labels, bool finds_argmax, Tally* tallies, float* logits,
                       Index logits_stride) {
  const Head head = shared;
  for (Index row = 0; row < strip.rows; ++row, sums += stride, logits += logits_stride) {
    Floats most = -kInfinity, total = 0.0f, exponentials = 0.0f;
    ForEachGroup(strip.cols, [&](Index col, auto lanes) JAXOPS_LAMBDA {
      Floats z = Load(sums + col);
      if (head.bias.data) z = z + Load(head.bias, strip.col + col, lanes);
      z = z * head.scale;
      if (head.cap != 0) z = Tanh(z) * head.cap;
      total = total + Padded(z, lanes, 0);
      z = Padded(z, lanes, -kInfinity);
      most = Max(z, most);  // It passes over NaN, which the exponentials keep.
      Prefetch(Input{logits}, col + strip.rows * logits_stride);
      Store(logits + col, z);
    });

    Tally& tally = tallies[row];
    const float here = Fold(most, [](float a, float b) JAXOPS_LAMBDA { return a > b ? a : b; });
    const bool grows = here > tally.largest, was_nan = tally.exponentials != tally.exponentials;
    if (grows) {
      tally.exponentials *= __builtin_exp(static_cast<double>(tally.largest) - here);
      tally.largest = here;
    }
    const Floats largest = tally.largest;
    for (Index col = 0; col < strip.cols; col += kWidth) {
      exponentials = exponentials + Exp(Load(logits + col) - largest);
    }
    const float sum = Sum(exponentials);
    tally.exponentials += sum;
    tally.total += Sum(total);
    if (const Index label = labels[row] - strip.col; 0 <= label && label < strip.cols)
      tally.picked = logits[label];
    if (finds_argmax && !was_nan && (grows || sum != sum)) {
      tally.argmax = strip.col + FirstLargest(logits, strip.cols, here, sum != sum);
    }
  }
}

inline void Differentiate(const Head& shared, const float* logits, Index stride, Block block,
                          const std::uint32_t* labels, const Slopes* slopes, Output to, float* column_sums) {
  const Head head = shared;
  const float factor = head.cap != 0 ? head.cap * head.scale : head.scale;
  const Floats lane = LaneNumbers();
  for (Index row = 0; row < block.rows; ++row) {
    const Slopes slope = slopes[row];
    const Index label = labels[row] - block.col;
    for (Index col = 0, at = row * stride; col < block.cols; col += kWidth, at += kWidth) {
      PrefetchStream(Input{logits}, at, Whole{});
      const Floats z = Load(logits + at);
      Floats dz = Fma(Exp(z - slope.largest), slope.softmax, slope.even);
      if (col <= label && label < col + kWidth) {
        dz = IfPositive(Abs(lane - static_cast<float>(label - col)), dz, dz + slope.picked);
      }
      if (head.cap != 0) {
        const Floats tanh = z / head.cap;
        dz = dz * Fma(-tanh, tanh, 1.0f);
      }
      dz = dz * factor;
      if (column_sums) Store(column_sums + col, row ? Load(column_sums + col) + dz : dz);
      Store(to, at, dz);
    }
  }
}

}  // namespace cross_entropy

inline constexpr CrossEntropyKernels kCrossEntropy{cross_entropy::TallyStrip, cross_entropy::Differentiate};

}  // namespace jaxops::JAXOPS_ISA
