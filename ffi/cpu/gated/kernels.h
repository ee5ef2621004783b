// What gating's vector code provides. Like cpu/types.h, this header has no function bodies.
#pragma once

#include "cpu/types.h"

namespace jaxops {

// activation(gate) * up, forward if `out` is present and otherwise backward.
struct Gated {
  Activation activation = Activation::kIdentity;
  Input gate, up, dout;
  Output out, dgate, dup;
};

struct GatedKernels {
  void (*row)(const Gated& arrays, Index count);
};

}  // namespace jaxops
