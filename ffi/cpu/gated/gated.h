// The gated activations, on threads.
#pragma once

#include "cpu/gated/kernels.h"
#include "cpu/parallel.h"

namespace jaxops {

void RunGated(const Context& context, const Gated& arrays, Index size);

// x and dx are [rows, 2, cols]: up, then gate. out and dout are [rows, cols]. It is forward if out is
// present.
struct Glu {
  Activation activation = Activation::kIdentity;
  Index rows = 0, cols = 0;
  Input x, dout;
  Output out, dx;
};

void RunGlu(const Context& context, const Glu& glu);

}  // namespace jaxops
