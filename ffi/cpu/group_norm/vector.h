// Passes over rows of channels.
#pragma once

#include "cpu/group_norm/kernels.h"
#include "cpu/vector/activations.h"
#include "cpu/vector/rows.h"

namespace jaxops::JAXOPS_ISA {
namespace group_norm {

// Calls body(element, column, lanes).
template <typename Body>
JAXOPS_INLINE void ForEachOf(Index first, Index end, Index cols, Body body) {
  for (Index row = first; row < end; ++row) {
    ForEachGroup(cols, [&](Index col, auto lanes) JAXOPS_LAMBDA { body(row * cols + col, col, lanes); });
  }
}

template <typename Lanes>
JAXOPS_INLINE Floats Streamed(Input from, Index at, Lanes lanes) {
  PrefetchStream(from, at, lanes);
  return Load(from, at, lanes);
}

JAXOPS_INLINE void AddTo(float* sums, const Floats& x) { Store(sums, Load(sums) + x); }

inline void Moments(Input x, Index cols, Index first, Index end, float* centre, float* sums, float* squares) {
  ForEachOf(first, first + 1, cols, [&](Index at, Index col, auto lanes) JAXOPS_LAMBDA {
    Store(centre + col, Load(x, at, lanes));
    Store(sums + col, 0.0f), Store(squares + col, 0.0f);
  });
  ForEachOf(first, end, cols, [&](Index at, Index col, auto lanes) JAXOPS_LAMBDA {
    const Floats shifted = Streamed(x, at, lanes) - Load(centre + col);
    AddTo(sums + col, shifted), AddTo(squares + col, shifted * shifted);
  });
}

template <typename Lanes>
JAXOPS_INLINE Floats Preactivation(const Normalised& job, const Floats& shifted, Index at, Index col,
                                   Lanes lanes) {
  const Floats z = Fma(shifted, Load(job.gain + col), Load(job.offset + col));
  return job.residual.data ? z + Streamed(job.residual, at, lanes) : z;
}

inline void Normalise(const Normalised& given, Index first, Index end, Output out) {
  WithActivation(given.activation, [&](auto kind) {
    const Normalised job = given;
    ForEachOf(first, end, job.cols, [&](Index at, Index col, auto lanes) JAXOPS_LAMBDA {
      const Floats z =
          Preactivation(job, Streamed(job.x, at, lanes) - Load(job.centre + col), at, col, lanes);
      PrefetchStream(out, at, lanes);
      Store(out, at, lanes, Activate<decltype(kind)::value>(z).value);
    });
  });
}

// Calls body(element, column, lanes, x - centre, g).
template <typename Body>
JAXOPS_INLINE void ForEachGradient(const Normalised& given, Index first, Index end, Input dout, Body body) {
  WithActivation(given.activation, [&, body](auto kind) {
    const Normalised job = given;
    ForEachOf(first, end, job.cols, [&](Index at, Index col, auto lanes) JAXOPS_LAMBDA {
      const Floats shifted = Streamed(job.x, at, lanes) - Load(job.centre + col);
      Floats g = Streamed(dout, at, lanes);
      if constexpr (decltype(kind)::value != Activation::kIdentity) {
        const Floats z =
            job.out.data ? Streamed(job.out, at, lanes) : Preactivation(job, shifted, at, col, lanes);
        g = g * Activate<decltype(kind)::value>(z).slope;
      }
      body(at, col, lanes, shifted, g);
    });
  });
}

inline void Correlate(const Normalised& job, Index first, Index end, Input dout, float* sums,
                      float* products) {
  for (Index col = 0; col < job.cols; col += kWidth) Store(sums + col, 0.0f), Store(products + col, 0.0f);
  ForEachGradient(job, first, end, dout,
                  [=](Index, Index col, auto, const Floats& shifted, const Floats& g)
                      JAXOPS_LAMBDA { AddTo(sums + col, g), AddTo(products + col, g * shifted); });
}

inline void Differentiate(const Normalised& job, Index first, Index end, Input dout,
                          const NormalisedGradients& to) {
  ForEachGradient(
      job, first, end, dout,
      [to, gain = job.gain](Index at, Index col, auto lanes, const Floats& shifted, const Floats& g)
          JAXOPS_LAMBDA {
            if (to.dresidual.data) Store(to.dresidual, at, lanes, g);
            if (!to.dx.data) return;
            PrefetchStream(to.dx, at, lanes);
            Store(to.dx, at, lanes,
                  Fma(g, Load(gain + col), Fma(shifted, Load(to.along + col), Load(to.shared + col))));
          });
}

}  // namespace group_norm

inline constexpr GroupNormKernels kGroupNorm = {group_norm::Moments, group_norm::Normalise,
                                                group_norm::Correlate, group_norm::Differentiate};

}  // namespace jaxops::JAXOPS_ISA
