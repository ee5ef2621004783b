// activation(gate) * up. The backward recomputes the activation, and writes both gradients in one pass.
#pragma once

#include "cpu/gated/kernels.h"
#include "cpu/vector/activations.h"
#include "cpu/vector/rows.h"

namespace jaxops::JAXOPS_ISA {

template <Activation kind>
void GatedForward(const Gated a, Index count) {
  const auto group = [&](Index at, auto lanes) JAXOPS_LAMBDA {
    PrefetchStream(a.gate, at, lanes);
    PrefetchStream(a.up, at, lanes);
    PrefetchStream(a.out, at, lanes);
    const Floats value = Activate<kind>(Load(a.gate, at, lanes)).value;
    Store(a.out, at, lanes, value * Load(a.up, at, lanes));
  };
  ForEachGroupOf(count, group, a.gate, a.up, a.out);
}

template <Activation kind>
void GatedBackward(const Gated a, Index count) {
  const auto group = [&](Index at, auto lanes) JAXOPS_LAMBDA {
    PrefetchStream(a.gate, at, lanes);
    PrefetchStream(a.dout, at, lanes);
    const Activated gate = Activate<kind>(Load(a.gate, at, lanes));
    const Floats dout = Load(a.dout, at, lanes);
    if (a.dup.data) {
      PrefetchStream(a.dup, at, lanes);
      Store(a.dup, at, lanes, dout * gate.value);
    }
    if (a.dgate.data) {
      PrefetchStream(a.up, at, lanes);
      PrefetchStream(a.dgate, at, lanes);
      Store(a.dgate, at, lanes, dout * Load(a.up, at, lanes) * gate.slope);
    }
  };
  ForEachGroupOf(count, group, a.gate, a.up, a.dout, a.dgate, a.dup);
}

inline void GatedRow(const Gated& arrays, Index count) {
  WithActivation(arrays.activation, [&](auto kind) {
    constexpr Activation activation = decltype(kind)::value;
    (arrays.out.data ? GatedForward<activation> : GatedBackward<activation>)(arrays, count);
  });
}

inline constexpr GatedKernels kGated{GatedRow};

}  // namespace jaxops::JAXOPS_ISA
