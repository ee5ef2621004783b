// Finishing float32 sums while they are in L1: bias, accumulation, activation, and the one rounding.
#pragma once

#include "cpu/vector/activations.h"
#include "cpu/vector/rows.h"

namespace jaxops::JAXOPS_ISA {

template <Activation kind>
void WriteBackWith(const float* sums, Index stride, const Block block, const Sink to) {
  for (Index row = 0; row < block.rows; ++row) {
    const Index start = (block.row + row) * to.stride + block.col;
    const auto finish = [&](Index col, auto lanes) JAXOPS_LAMBDA {
      // The next call writes the rows just below these.
      const Index at = start + col, ahead = at + block.rows * to.stride;
      Floats z = Load(sums + row * stride + col);
      if (to.bias.data) z = z + Load(to.bias, block.col + col, Untyped(lanes));
      if (to.addend.data) z = z + Load(to.addend, at, Untyped(lanes));
      const Activated activated = Activate<kind>(z);
      if (to.preactivation.data) {
        Prefetch(Typed(to.preactivation, lanes), ahead);
        Store(to.preactivation, at, lanes, to.saves_slope ? SavedSlope(activated.slope) : z);
      }
      Prefetch(Typed(to.result, lanes), ahead);
      Store(to.result, at, lanes, activated.value);
    };
    ForEachGroupOf<kind == Activation::kIdentity>(block.cols, finish, to.result, to.preactivation);
  }
}

inline void WriteBack(const float* sums, Index stride, Block block, const Sink& to) {
  WithActivation(to.activation,
                 [&](auto kind) { WriteBackWith<decltype(kind)::value>(sums, stride, block, to); });
}

}  // namespace jaxops::JAXOPS_ISA
