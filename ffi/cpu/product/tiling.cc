#include "cpu/product/tiling.h"

#include <algorithm>
#include <limits>

#include "cpu/product/tile.h"

namespace jaxops {
namespace {

// Times per element, in multiply-adds.
constexpr double kPackCost = 8, kWriteCost = 8, kActivationCost = 24;

// A small result with a deep contraction, such as most weight gradients, has too few tiles for a
// large machine. Its depth is cut into slices, whose partial results take at most 8 MiB.
constexpr Index kMaxPartialSums = 2 << 20, kMaxSlices = 64, kMinBlocksPerSlice = 4;

// Cores run at different speeds, so the last task is expected to end this share of a task late.
constexpr double kStraggling = 0.2;

double Fused(Activation activation) { return activation == Activation::kIdentity ? 0 : kActivationCost; }

// Steps through the useful numbers of tiles along one side.
Index NextCount(Index count) { return count + std::max<Index>(1, count / 4); }

}  // namespace

double TileCost(const Product& product, Index rows, Index cols, Index depth) {
  const double height = static_cast<double>(rows), width = static_cast<double>(cols);
  const double packing = height * (kPackCost + Fused(product.left.source.activation)) +
                         width * (kPackCost + Fused(product.right.source.activation));
  return static_cast<double>(depth) * (height * width + packing) +
         height * width * (kWriteCost + Fused(product.sink.activation));
}

Tiling PlanTiling(const Product& product, const Microkernel& micro, Index threads) {
  // An empty side still gets a tile, to take the other operand's sums.
  const Index rows = std::max<Index>(product.rows, 1), cols = std::max<Index>(product.cols, 1);
  const Index depth = std::max<Index>(product.depth, 1);

  Tiling tiling{};
  const Index blocks = CeilDiv(depth, DeepestBlock(micro));
  const Index slices = std::clamp<Index>(
      std::min(kMaxPartialSums / (rows * cols), blocks / kMinBlocksPerSlice), 1, kMaxSlices);
  tiling.block_depth = BlockDepth(micro, depth);
  tiling.slice_depth = CeilDiv(blocks, slices) * tiling.block_depth;
  if (micro.scale) {
    tiling.slice_depth =
        std::min(tiling.slice_depth, kMaxIntegerDepth / tiling.block_depth * tiling.block_depth);
  }
  tiling.slices = CeilDiv(depth, tiling.slice_depth);

  // Each task packs its own operands, which needs no barriers. Large tiles pack less; small ones
  // share out evenly.
  Tiling best = tiling;
  double best_time = std::numeric_limits<double>::infinity();
  const Index fewest_row_tiles = CeilDiv(rows, kMaxRowsPerTask);
  for (Index down = fewest_row_tiles; down <= fewest_row_tiles + 2 * threads; down = NextCount(down)) {
    tiling.rows = RoundUp(CeilDiv(rows, down), micro.tile_rows);
    tiling.row_tiles = CeilDiv(rows, tiling.rows);
    const Index widest =
        blocks == 1 ? kMaxColsPerTask : std::min(kMaxColsPerTask, kMaxSumsPerTask / tiling.rows);
    const Index fewest_col_tiles = CeilDiv(cols, widest / kMaxWidth * kMaxWidth);
    for (Index across = fewest_col_tiles; across <= fewest_col_tiles + 2 * threads;
         across = NextCount(across)) {
      tiling.cols = RoundUp(CeilDiv(cols, across), kMaxWidth);
      tiling.col_tiles = CeilDiv(cols, tiling.cols);
      const double rounds =
          static_cast<double>(CeilDiv(tiling.tasks(), threads)) + (threads > 1 ? kStraggling : 0);
      const double time = rounds * TileCost(product, tiling.rows, tiling.cols, tiling.slice_depth);
      if (time < best_time) {
        best_time = time;
        best = tiling;
      }
    }
  }
  return best;
}

}  // namespace jaxops
