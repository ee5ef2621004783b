// activation(gate) * up. The backward recomputes the activation, and writes both gradients in one pass.
#pragma once

#include "cpu/vector/activations.h"
#include "cpu/vector/formats.h"

namespace jaxops::JAXOPS_ISA {

template <Activation kind>
void GatedForward(const Gated a, Index count) {
  ForEachGroup(count, [&](Index at, auto lanes) JAXOPS_LAMBDA {
    PrefetchStream(a.gate, at);
    PrefetchStream(a.up, at);
    PrefetchStream(a.out, at);
    const Floats value = Activate<kind>(Load(a.gate, at, lanes)).value;
    Store(a.out, at, lanes, value * Load(a.up, at, lanes));
  });
}

template <Activation kind>
void GatedBackward(const Gated a, Index count) {
  ForEachGroup(count, [&](Index at, auto lanes) JAXOPS_LAMBDA {
    PrefetchStream(a.gate, at);
    PrefetchStream(a.dout, at);
    const Activated gate = Activate<kind>(Load(a.gate, at, lanes));
    const Floats dout = Load(a.dout, at, lanes);
    if (a.dup.data) {
      PrefetchStream(a.dup, at);
      Store(a.dup, at, lanes, dout * gate.value);
    }
    if (a.dgate.data) {
      PrefetchStream(a.up, at);
      PrefetchStream(a.dgate, at);
      Store(a.dgate, at, lanes, dout * Load(a.up, at, lanes) * gate.slope);
    }
  });
}

inline void GatedRow(const Gated& arrays, Index count) {
  WithActivation(arrays.activation, [&](auto kind) {
    constexpr Activation activation = decltype(kind)::value;
    (arrays.out.data ? GatedForward<activation> : GatedBackward<activation>)(arrays, count);
  });
}

}  // namespace jaxops::JAXOPS_ISA
