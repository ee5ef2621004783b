// The softmax, as a product writes its logits back and as the next ones are about to pack their gradient.
#pragma once

#include "cpu/cross_entropy/kernels.h"
#include "cpu/vector/reductions.h"

namespace jaxops::JAXOPS_ISA {
namespace cross_entropy {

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
      const Floats bias = head.bias.data ? Load(head.bias, strip.col + col, lanes) : 0.0f;
      z = (z + bias) * head.scale;
      if (head.cap != 0) z = Tanh(z) * head.cap;
      if (head.rules_out) z = IfPositive(-__FLT_MAX__ - bias, z + bias, z);
      z = Padded(z, lanes, -kInfinity);
      most = Max(z, most);  // It passes over NaN, which the exponentials keep.
      Prefetch(Input{logits}, col + strip.rows * logits_stride);
      Store(logits + col, z);
    });

    Tally& tally = tallies[row];
    const float here = LargestLane(most);
    const bool grows = here > tally.largest, was_nan = tally.exponentials != tally.exponentials;
    if (grows) {
      const double drop = static_cast<double>(tally.largest) - here;
      tally.exponentials *= __builtin_exp(drop), tally.total += drop * static_cast<double>(tally.count);
      tally.largest = here;
    }
    const Floats largest = tally.largest;
    ForEachGroup(strip.cols, [&](Index col, auto lanes) JAXOPS_LAMBDA {
      const Floats z = Load(logits + col) - largest;
      exponentials = exponentials + Exp(z), total = total + Padded(z, lanes, 0);
    });
    const float sum = SumOfLanes(exponentials);
    tally.exponentials += sum;
    tally.total += SumOfLanes(total), tally.count += strip.cols;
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
        const Floats tanh = Max(-1.0f, z / head.cap);  // A class that is ruled out has no slope.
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
