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
  const Masking masking = strip.masking;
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
    Floats masked = fill;
    if (bias.data) {
      Prefetch(bias, start + col + strip.rows * strip.bias_step);
      const Floats offset = Load(bias, start + col, lanes);
      score = score + offset;
      if (masking == Masking::kKeepsBias) masked = masked + offset;
    }
    if (masking == Masking::kAdds) masked = masked + score;
    store(col, lanes, seen ? IfPositive(Load(seen + col), score, masked) : score);
  });
  return most;
}

template <typename Lanes>
JAXOPS_INLINE Floats LoadRow(const Source& from, Index row, Index col, Lanes lanes) {
  return row < 0 ? 0.0f : Round(Load(from.values, row * from.stride + col, lanes), from.round_to);
}

inline void AddRow(const Source& from, Index row, Index width, float factor, float* to) {
  ForEachGroup(width, [&](Index col, auto lanes) JAXOPS_LAMBDA {
    Store(to + col, Fma(LoadRow(from, row, col, lanes), factor, Load(to + col)));
  });
}

// Rounds to a nearest bfloat16 in two steps, by Veltkamp's splitting. Above 2^111 the result is not finite.
JAXOPS_INLINE Floats NearestBF16(const Floats& x) { return Fma(x, -0x1p16f, Fma(x, 0x1p16f, x)); }

// A column that holds the largest of the scores.
JAXOPS_INLINE Index ColumnOf(float largest, const float* scores, Index cols) {
  Floats found = 0.0f, numbers = LaneNumbers();
  for (Index col = 0; col < cols; col += kWidth, numbers = numbers + static_cast<float>(kWidth)) {
    found = IfPositive(largest - Load(scores + col), found, numbers);
  }
  return Least(static_cast<Index>(LargestLane(found)), cols - 1);
}

inline void Accumulate(const ScoreStrip& strip, float* products, const RunningRows& rows,
                       const Source& values) {
  constexpr Index kSame = -2, kNone = -1;
  Row marks, slopes;
  alignas(64) float decays[kMaxWidth] = {};
  Index pivots[kMaxTileRows];
  const Index cols = strip.cols, width = rows.width;
  // Every row's maximum comes first, so that one's reduction overlaps with the next.
  for (Index row = 0; row < strip.rows; ++row) {
    const float* seen = MarkSeen(strip, row, marks.values) ? marks.values : nullptr;
    float* scores = products + row * kLeftStride;
    const float here = LargestLane(MakeScores(strip, row, seen, scores, slopes.values));
    const float before = rows.largest[row], after = here > before ? here : before;
    decays[row] = before - after, rows.largest[row] = after;
    pivots[row] = !(here > before) ? kSame : here == strip.fill ? kNone : ColumnOf(here, scores, cols);
    // A NaN stays, so that it reaches the total.
    if (pivots[row] >= 0 && scores[pivots[row]] == here) scores[pivots[row]] = -kInfinity;
  }
  for (Index row = 0; row < strip.rows; row += kWidth) Store(decays + row, Exp(Load(decays + row)));

  const bool rounds = strip.factor_dtype == DType::kBF16;
  for (Index row = 0; row < strip.rows; ++row, products += kLeftStride) {
    float *totals = rows.totals + row * kMaxWidth, *sums = rows.values + row * rows.stride;
    Pivot& pivot = rows.pivots[row];
    const Floats shift = rows.largest[row], decay = decays[row];
    // The strip is summed on its own, or a long running sum would lose its small terms.
    Floats total = 0.0f, earlier = Load(totals);
    for (Index col = 0; col < cols; col += kWidth) {
      Floats weight = Exp(Load(products + col) - shift);
      if (rounds) weight = NearestBF16(weight);  // So that the output is a true mean of the values.
      total = total + weight;
      Store(products + col, weight);
    }
    if (pivots[row] != kSame && pivot.key >= 0) {
      earlier = earlier + 1.0f / kWidth;
      AddRow(values, pivot.key, width, pivot.kept, sums);
    }
    Store(totals, Fma(earlier, decay, total));
    for (Index col = 0; col < width; col += kWidth) Store(sums + col, Load(sums + col) * decay);
    const bool drops = MarkKept(strip, row, marks.values);
    if (pivots[row] == kNone) pivot = {-1, 0};
    if (pivots[row] >= 0) {
      pivot = {static_cast<std::int32_t>(strip.first_key + pivots[row]),
               drops ? marks.values[pivots[row]] : 1};
    }
    for (Index col = 0; drops && col < cols; col += kWidth) {
      Store(products + col, Load(products + col) * Load(marks.values + col));
    }
  }
}

inline float Finish(const RunningRows& row, const Source& values, bool keeps_zeros, const Remainder& to) {
  const Pivot pivot = *row.pivots;
  // The pivot's weight is NaN if its score is infinite.
  const float others = SumOfLanes(Load(row.totals)),
              own = pivot.key < 0 ? 0 : 1 + (*row.largest - *row.largest);
  const float total = others + own, divisor = total == 0 && keeps_zeros ? 1 : total;
  struct Parts {
    Floats out, remainder;
  };
  const auto parts_at = [&](Index col, auto lanes) JAXOPS_LAMBDA -> Parts {
    const Floats rest = Load(row.values + col), value = LoadRow(values, pivot.key, col, lanes) * pivot.kept;
    const Floats out = (rest + value) / divisor, stored = Round(out, to.out_dtype);
    const Floats remainder =
        own > others ? Fma(value, -others, rest) / divisor - (stored - value) : out - stored;
    return {out, Padded(remainder, lanes, 0)};
  };
  float unit = __FLT_MIN__;
  if (to.remainder.data) {
    Floats most = unit;
    ForEachGroup(row.width, [&](Index col, auto lanes)
                                JAXOPS_LAMBDA { most = Max(Abs(parts_at(col, lanes).remainder), most); });
    *to.unit = unit = LargestLane(most);
  }
  ForEachGroup(row.width, [&](Index col, auto lanes) JAXOPS_LAMBDA {
    const Parts parts = parts_at(col, lanes);
    if (to.remainder.data) Store(to.remainder, col, lanes, parts.remainder * (1 / unit));
    Store(row.values + col, parts.out);
  });
  return total;
}

inline float Dot(Input a, Input b, DType round_to, Index count) {
  Floats total = 0.0f;
  ForEachGroup(count, [&](Index col, auto lanes) JAXOPS_LAMBDA {
    total = Fma(Round(Load(a, col, lanes), round_to), Round(Load(b, col, lanes), round_to), total);
  });
  return SumOfLanes(total);
}

inline void Measure(const OutputRow& row, const Source& values, Index width, float keep_scale,
                    RowTerms& terms) {
  Floats along = 0.0f, excess = 0.0f;
  ForEachGroup(width, [&](Index col, auto lanes) JAXOPS_LAMBDA {
    const Floats dout = Round(Load(row.dout, col, lanes), row.round_dout_to), out = Load(row.out, col, lanes);
    const Floats remainder = Load(row.remainder, col, lanes) * row.unit;
    along = Fma(dout, out + remainder, along);
    excess = Fma(dout, LoadRow(values, terms.pivot, col, lanes) * keep_scale - out - remainder, excess);
  });
  terms.along = SumOfLanes(along), terms.pivot_excess = SumOfLanes(excess);
}

inline void Differentiate(const ScoreStrip& strip, RowTerms* rows, bool notes_leaks, float* products,
                          float* gradients, float* dbias, Index dbias_step) {
  Row seen, kept, slopes;
  const Index cols = strip.cols;
  const float scale = strip.scale;
  const bool is_capped = strip.cap != 0, rounds = strip.factor_dtype == DType::kBF16;
  for (Index row = 0; row < strip.rows; ++row, products += kLeftStride, gradients += kLeftStride) {
    const bool hides = MarkSeen(strip, row, seen.values), drops = MarkKept(strip, row, kept.values);
    RowTerms& terms = rows[row];
    const Floats largest = terms.largest, log_sum = terms.log_sum, along = terms.along;
    const bool is_plain = !hides && !drops && !is_capped && !strip.bias.data;
    if (!is_plain) MakeScores(strip, row, hides ? seen.values : nullptr, products, slopes.values);
    const Index pivot = terms.pivot - strip.first_key;
    const bool has_pivot = 0 <= pivot && pivot < cols && (!drops || kept.values[pivot] != 0);
    const Index pivots_group = has_pivot ? pivot / kWidth * kWidth : -1;
    const auto weight_of = [&](const Floats& score) JAXOPS_LAMBDA { return Exp(score - largest - log_sum); };
    const auto excess_of = [&](const Floats& dweight, Index col) JAXOPS_LAMBDA {
      if (col != pivots_group) return dweight - along;
      return IfPositive(Abs(LaneNumbers() - static_cast<float>(pivot - col)), dweight - along,
                        terms.pivot_excess);
    };
    const auto as_factor = [&](const Floats& x) JAXOPS_LAMBDA { return rounds ? NearestBF16(x) : x; };
    // The exact gradients of a row's scores sum to 0. Those with no weight may be made of padding.
    Floats leak = 0.0f, squares = 0.0f;
    if (!hides && !drops && !is_capped && !dbias) {
      const float to_score = is_plain ? scale : 1;
      ForEachGroup(cols, [&](Index col, auto lanes) JAXOPS_LAMBDA {
        const Floats weight = Padded(weight_of(Load(products + col) * to_score), lanes, 0);
        const Floats gradient =
            Padded(as_factor(excess_of(Load(gradients + col), col) * scale * weight), lanes, 0);
        leak = leak + gradient, squares = Fma(gradient, gradient, squares);
        Store(gradients + col, gradient);
        Store(products + col, weight);
      });
    } else {
      const bool cuts = hides && strip.masking != Masking::kAdds,
                 keeps_bias = strip.masking == Masking::kKeepsBias;
      ForEachGroup(cols, [&](Index col, auto lanes) JAXOPS_LAMBDA {
        const Floats weight = weight_of(Load(products + col)), keep = drops ? Load(kept.values + col) : 1.0f;
        const Floats dscore = excess_of(Load(gradients + col) * keep, col) * weight;
        Floats gradient = cuts ? IfPositive(Load(seen.values + col), dscore, 0.0f) : dscore;
        if (const Index at = row * dbias_step + col; dbias) {
          Store(Output{dbias}, at, lanes, Load(Input{dbias}, at, lanes) + (keeps_bias ? dscore : gradient));
        }
        if (is_capped) gradient = gradient * Load(slopes.values + col);
        gradient = gradient * scale;
        const Floats factor = as_factor(gradient);
        leak = leak + IfPositive(weight, Fma(dscore, terms.pivot_slope * scale, factor - gradient), 0.0f);
        squares = IfPositive(weight, Fma(factor, factor, squares), squares);
        Store(gradients + col, factor);
        Store(products + col, IfPositive(keep, weight * keep, 0.0f));
      });
    }
    if (notes_leaks) terms.leak += SumOfLanes(leak), terms.squares += SumOfLanes(squares);
  }
}

inline void UndoLeak(const RowTerms& terms, const Source& keys, Index width, float* dquery) {
  if (terms.pivot < 0) return;
  Floats of_key = 0.0f, of_gradient = 0.0f;
  ForEachGroup(width, [&](Index col, auto lanes) JAXOPS_LAMBDA {
    const Floats key = LoadRow(keys, terms.pivot, col, lanes);
    const Floats gradient = Padded(Fma(key, -terms.leak, Load(dquery + col)), lanes, 0);
    of_key = Fma(key, key, of_key), of_gradient = Fma(gradient, gradient, of_gradient);
  });
  const float expected = terms.squares * SumOfLanes(of_key), found = 2 * SumOfLanes(of_gradient);
  const float share = found < expected ? 1 - found / expected : 0;
  AddRow(keys, terms.pivot, width, -terms.leak * share, dquery);
}

}  // namespace attention

inline constexpr AttentionKernels kAttention{
    attention::SeenSpan, attention::Accumulate,    attention::Finish,  attention::Dot,
    attention::Measure,  attention::Differentiate, attention::UndoLeak};

}  // namespace jaxops::JAXOPS_ISA
