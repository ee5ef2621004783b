// The running softmax and its gradient, on a strip of products that is still in L1.
#pragma once

#include "cpu/attention/masks.h"

namespace jaxops::JAXOPS_ISA {
namespace attention {

// Makes a row's scores in place, with -inf in the padding, and returns the largest in each lane.
// `slopes` receives the cap's derivative, if there is a cap.
JAXOPS_INLINE Floats MakeScores(const ScoreStrip& strip, Index row, const float* seen, float* scores,
                                float* slopes) {
  const float scale = strip.scale, cap = strip.cap, fill = strip.fill;
  const Input bias = strip.bias;
  const Index start = row * strip.bias_step;
  Floats most = -kInfinity;
  const auto store = [&](Index col, auto lanes, const Floats& score) JAXOPS_LAMBDA {
    const Floats padded = Padded(score, lanes, -kInfinity);
    most = Max(padded, most);  // It passes over NaN, which the exponentials keep.
    Store(scores + col, padded);
  };
  if (cap == 0 && !bias.data && !seen) {
    ForEachGroup(strip.cols,
                 [&](Index col, auto lanes) JAXOPS_LAMBDA { store(col, lanes, Load(scores + col) * scale); });
    return most;
  }
  ForEachGroup(strip.cols, [&](Index col, auto lanes) JAXOPS_LAMBDA {
    Floats score = Load(scores + col) * scale;
    if (cap != 0) {
      const Floats tanh = Tanh(score * (1 / cap));
      Store(slopes + col, Fma(-tanh, tanh, 1.0f));
      score = tanh * cap;
    }
    if (bias.data) {
      Prefetch(bias, start + col + strip.rows * strip.bias_step);
      score = score + Load(bias, start + col, lanes);
    }
    store(col, lanes, seen ? IfPositive(Load(seen + col), score, fill) : score);
  });
  return most;
}

inline void Accumulate(const ScoreStrip& strip, float* products, float* largest, float* totals, float* values,
                       Index stride, Index width) {
  Row marks, slopes;
  alignas(64) float decays[kMaxWidth] = {};
  // Every row's maximum comes first, so that one's reduction overlaps with the next.
  for (Index row = 0; row < strip.rows; ++row) {
    const float* seen = MarkSeen(strip, row, marks.values) ? marks.values : nullptr;
    const float here = LargestLane(MakeScores(strip, row, seen, products + row * kLeftStride, slopes.values));
    const float before = largest[row], after = here > before ? here : before;
    decays[row] = before - after, largest[row] = after;
  }
  for (Index row = 0; row < strip.rows; row += kWidth) Store(decays + row, Exp(Load(decays + row)));

  const Index cols = strip.cols;
  for (Index row = 0; row < strip.rows;
       ++row, products += kLeftStride, totals += kMaxWidth, values += stride) {
    const Floats shift = largest[row], decay = decays[row];
    Floats total = Load(totals) * decay;
    for (Index col = 0; col < cols; col += kWidth) {
      const Floats weight = Exp(Load(products + col) - shift);
      total = total + weight;
      Store(products + col, weight);
    }
    Store(totals, total);
    for (Index col = 0; col < width; col += kWidth) Store(values + col, Load(values + col) * decay);
    if (!MarkKept(strip, row, marks.values)) continue;
    for (Index col = 0; col < cols; col += kWidth) {
      Store(products + col, Load(products + col) * Load(marks.values + col));
    }
  }
}

inline float Normalise(const float* totals, float* values, Index width, bool keeps_zeros) {
  const float total = SumOfLanes(Load(totals));
  if (total == 0 && keeps_zeros) return total;
  for (Index col = 0; col < width; col += kWidth) Store(values + col, Load(values + col) / total);
  return total;
}

inline float Dot(Input a, DType round_a_to, Input b, Index count) {
  Floats total = 0.0f;
  ForEachGroup(count, [&](Index col, auto lanes) JAXOPS_LAMBDA {
    total = Fma(Round(Load(a, col, lanes), round_a_to), Load(b, col, lanes), total);
  });
  return SumOfLanes(total);
}

inline float Spread(const Source& values, Index rows, Index cols) {
  const float share = 1 / static_cast<float>(rows);
  Floats total = 0.0f;
  ForEachGroup(cols, [&](Index col, auto lanes) JAXOPS_LAMBDA {
    Floats sum = 0.0f, squares = 0.0f;
    for (Index row = 0; row < rows; ++row) {
      const Floats x = Load(values.values, row * values.stride + col, lanes);
      sum = sum + x, squares = Fma(x, x, squares);
    }
    total = total + (squares - sum * sum * share) * share;
  });
  return SumOfLanes(total);
}

inline void Differentiate(const ScoreStrip& strip, RowConstants rows, float* products, float* gradients,
                          float* dbias, Index dbias_step) {
  Row seen, kept, slopes;
  const Index cols = strip.cols;
  const float scale = strip.scale;
  const bool is_capped = strip.cap != 0;
  for (Index row = 0; row < strip.rows; ++row, products += kLeftStride, gradients += kLeftStride) {
    const bool hides = MarkSeen(strip, row, seen.values), drops = MarkKept(strip, row, kept.values);
    const Floats shift = rows.shift[row], along = rows.along[row];
    const Floats log_sum = rows.log_sum ? rows.log_sum[row] : 0.0f;
    MakeScores(strip, row, hides ? seen.values : nullptr, products, slopes.values);
    const auto weight_at = [&](Index col)
                               JAXOPS_LAMBDA { return Exp(Load(products + col) - shift - log_sum); };
    if (!hides && !drops && !is_capped && !dbias) {
      for (Index col = 0; col < cols; col += kWidth) {
        const Floats weight = weight_at(col);
        Store(gradients + col, (Load(gradients + col) - along) * scale * weight);
        Store(products + col, weight);
      }
      continue;
    }
    ForEachGroup(cols, [&](Index col, auto lanes) JAXOPS_LAMBDA {
      const Floats weight = weight_at(col), keep = drops ? Load(kept.values + col) : 1.0f;
      Floats gradient = (Load(gradients + col) * keep - along) * weight;
      if (hides) gradient = IfPositive(Load(seen.values + col), gradient, 0.0f);
      if (const Index at = row * dbias_step + col; dbias) {
        Store(Output{dbias}, at, lanes, Load(Input{dbias}, at, lanes) + gradient);
      }
      if (is_capped) gradient = gradient * Load(slopes.values + col);
      Store(gradients + col, gradient * scale);
      Store(products + col, IfPositive(keep, weight * keep, 0.0f));
    });
  }
}

}  // namespace attention

inline constexpr AttentionKernels kAttention{attention::SeenSpan,  attention::Accumulate,
                                             attention::Normalise, attention::Dot,
                                             attention::Spread,    attention::Differentiate};

}  // namespace jaxops::JAXOPS_ISA
