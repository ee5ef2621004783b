#include "cpu/packed/packed.h"

#include "cpu/runs.h"

namespace jaxops {

void PackedStack::Make(const Kernels& kernels, Block block, float* to, Index stride) const {
  const Index matrix = block.row / rows_;
  Codes own = codes_;
  own.bytes += matrix * CeilDiv(rows_, own.table ? 2 : 1) * own.cols;
  own.scales += matrix * CeilDiv(rows_, own.block) * own.cols;
  block.row %= rows_;
  kernels.packed->unpack(own, block, to, stride);
}

void PackedStack::Unpack(const Context& context, Index count, Output to) const {
  constexpr Index kRun = 2048;
  const Sink sink{to, codes_.cols, {}, {}, Activation::kIdentity, {}};
  ForEachRun(context, count * rows_, codes_.cols, [&](Index row, Index first, Index cols) {
    alignas(64) float run[kRun];
    for (Index col = first; col < first + cols; col += kRun) {
      const Block block{row, col, 1, std::min(kRun, first + cols - col)};
      Make(context.kernels, block, run, 0);
      context.kernels.write_back(run, 0, block, sink);
    }
  });
}

}  // namespace jaxops
