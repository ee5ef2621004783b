// The norms. A row comes from memory once, and later passes find it in the cache. While one pass runs, it
// fetches what another will need, so that memory is never idle.
#pragma once

#include "cpu/norm/passes.h"

namespace jaxops::JAXOPS_ISA {

// A row's normalised values are (x - mean - remainder) * rstd. The first difference is exact where the mean
// is far larger than the deviation, and the remainder is what the float32 mean missed.
struct RowStatistics {
  float mean = 0, remainder = 0, rstd = 0;

  template <bool centres>
  JAXOPS_INLINE Floats Normalised(const Floats& x) const {
    return (centres ? x - mean - remainder : x) * rstd;
  }
};

template <bool centres, typename Lanes>
JAXOPS_INLINE RowStatistics Measure(const NormForward& a, Index start, Index ahead) {
  const auto first_pass = [&](Index col, auto lanes, Sum* sums) JAXOPS_LAMBDA {
    const Floats x = Load(a.input, start + col, lanes);
    FetchIfPresent(a.out, start + col, lanes);
    if (a.sum.data) {
      Fetch(a.sum, start + col + ahead, lanes);
      Store(a.sum, start + col, lanes, x);
    }
    centres ? sums[0].Add(x) : sums[0].AddProducts(x, x);
  };
  RowStatistics row;
  const double first = MeansOfPass<Lanes, 1>(a.input.cols, first_pass).of[0];
  double variance = first;
  if constexpr (centres) {
    row.mean = static_cast<float>(first);
    const auto moments =
        MeansOfPass<Lanes, 2>(a.input.cols, [&](Index col, auto lanes, Sum* sums) JAXOPS_LAMBDA {
          const Floats shifted = Padded(Load(a.input, start + col, lanes) - row.mean, lanes, 0);
          sums[0].Add(shifted);
          sums[1].AddProducts(shifted, shifted);
        });
    row.remainder = static_cast<float>(moments.of[0]);
    variance = moments.of[1] - moments.of[0] * moments.of[0];
    if (variance < 0) variance = 0;
  }
  row.rstd = static_cast<float>(1 / __builtin_sqrt(variance + a.epsilon));
  return row;
}

template <bool centres, typename Lanes>
void NormaliseRows(const NormForward a, const float* gain, const float* bias) {
  const Index cols = a.input.cols, group = RowsPerGroup(cols), ahead = group * cols;
  for (Index first = 0; first < a.input.rows; first += group) {
    const Index count = Least(group, a.input.rows - first);
    RowStatistics rows[kMostGroupRows];
    for (Index i = 0; i < count; ++i) {
      rows[i] = Measure<centres, Lanes>(a, (first + i) * cols, ahead);
      if (a.mean) a.mean[first + i] = rows[i].mean;
      if (a.rstd) a.rstd[first + i] = rows[i].rstd;
    }
    for (Index i = 0; i < count && a.out.data; ++i) {
      const RowStatistics row = rows[i];
      const Index start = (first + i) * cols;
      Pass<Lanes>(0, cols, [&](Index col, auto lanes) JAXOPS_LAMBDA {
        Fetch(a.input.x, start + col + ahead, lanes);
        FetchIfPresent(a.input.residual, start + col + ahead, lanes);
        const Floats x = row.Normalised<centres>(Load(a.input, start + col, lanes));
        Store(a.out, start + col, lanes,
              bias ? Fma(x, Load(gain + col), Load(bias + col)) : x * Load(gain + col));
      });
    }
  }
}

// With g = dout * gain, dx is (g - shared - along * normalised) * rstd.
struct RowSlopes : RowStatistics {
  float shared = 0, along = 0;
};

template <bool centres, typename Lanes>
JAXOPS_INLINE RowSlopes Project(const NormBackward& a, const float* gain, Index index) {
  const Index start = index * a.input.cols;
  RowSlopes row;
  row.rstd = a.rstd[index];
  if (centres) row.mean = a.mean[index];
  if (!centres && !a.dx.data && !a.dresidual.data) return row;
  const auto means =
      MeansOfPass<Lanes, centres ? 3 : 1>(a.input.cols, [&](Index col, auto lanes, Sum* sums) JAXOPS_LAMBDA {
        FetchIfPresent(a.dx, start + col, lanes);
        FetchIfPresent(a.dresidual, start + col, lanes);
        FetchIfPresent(a.dsum, start + col, lanes);
        const Floats g = Load(a.dout, start + col, lanes) * Load(gain + col);
        Floats x = Load(a.input, start + col, lanes);
        if constexpr (centres) {
          x = Padded(x - row.mean, lanes, 0);
          sums[1].Add(x);
          sums[2].Add(g);
        }
        sums[0].AddProducts(g, x);
      });
  double along = means.of[0];
  if constexpr (centres) {
    row.remainder = static_cast<float>(means.of[1]);
    row.shared = static_cast<float>(means.of[2]);
    along -= means.of[1] * means.of[2];
  }
  row.along = static_cast<float>(along * row.rstd);
  return row;
}

template <bool centres, typename Lanes>
void DifferentiateRows(const NormBackward a, const float* gain, float* dscale, float* dbias) {
  const Index cols = a.input.cols, group = RowsPerGroup(cols), ahead = group * cols;
  for (Index first = 0; first < a.input.rows; first += group) {
    const Index count = Least(group, a.input.rows - first);
    RowSlopes rows[kMostGroupRows];
    for (Index i = 0; i < count; ++i) rows[i] = Project<centres, Lanes>(a, gain, first + i);
    for (Index i = 0; i < count; ++i) {
      const RowSlopes row = rows[i];
      const Index start = (first + i) * cols;
      Pass<Lanes>(0, cols, [&](Index col, auto lanes) JAXOPS_LAMBDA {
        const Index at = start + col;
        Fetch(a.input.x, at + ahead, lanes);
        Fetch(a.dout, at + ahead, lanes);
        FetchIfPresent(a.input.residual, at + ahead, lanes);
        const Floats x = row.Normalised<centres>(Load(a.input, at, lanes)), dout = Load(a.dout, at, lanes);
        if (dscale) Store(dscale + col, Fma(dout, x, Load(dscale + col)));
        if (dbias) Store(dbias + col, dout + Load(dbias + col));
        if (!a.dx.data && !a.dresidual.data) return;
        const Floats g = centres ? Fma(dout, Load(gain + col), -row.shared) : dout * Load(gain + col);
        Floats dx = Fma(x, -row.along, g) * row.rstd;
        if (a.dsum.data) dx = dx + Load(a.dsum, at, lanes);
        if (a.dx.data) Store(a.dx, at, lanes, dx);
        if (a.dresidual.data) Store(a.dresidual, at, lanes, dx);
      });
    }
  }
}

// Only bfloat16 has loops of its own, which keeps the compile short.
using BF16Lanes = Uniform<DType::kBF16>;

inline void NormForwardRows(const NormForward& a, const float* gain, const float* bias) {
  auto run = a.input.centres ? NormaliseRows<true, Whole> : NormaliseRows<false, Whole>;
  if constexpr (!kIsPortable) {
    if (AreBF16(a.input.x, a.input.residual, a.out, a.sum))
      run = a.input.centres ? NormaliseRows<true, BF16Lanes> : NormaliseRows<false, BF16Lanes>;
  }
  run(a, gain, bias);
}

inline void NormBackwardRows(const NormBackward& a, const float* gain, float* dscale, float* dbias) {
  auto run = a.input.centres ? DifferentiateRows<true, Whole> : DifferentiateRows<false, Whole>;
  if constexpr (!kIsPortable) {
    if (AreBF16(a.input.x, a.input.residual, a.dout, a.dsum, a.dx, a.dresidual))
      run = a.input.centres ? DifferentiateRows<true, BF16Lanes> : DifferentiateRows<false, BF16Lanes>;
  }
  run(a, gain, dscale, dbias);
}

inline constexpr NormKernels kNorm{NormForwardRows, NormBackwardRows};

}  // namespace jaxops::JAXOPS_ISA
