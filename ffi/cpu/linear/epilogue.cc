#include "cpu/linear/epilogue.h"

#include <vector>

#include "cpu/slices.h"

namespace jaxops {
namespace {

constexpr Index kStripRows = 4, kStripCols = 1024, kRowsPerSum = 256, kMaxSlices = 64;
constexpr double kCostPerElement = 32;

}  // namespace

void Epilogue(const Context& context, Index rows, Index cols, const Source& from, const Sink& to,
              const Sink& sums) {
  const Kernels& kernels = context.kernels;
  const Index slice_rows = RoundUp(CeilDiv(std::max<Index>(rows, 1), kMaxSlices), 64);
  const Index slices = CeilDiv(rows, slice_rows), strips = CeilDiv(cols, kStripCols);
  const bool summing = sums.result.data;
  std::vector<double> slice_sums(summing ? slices * cols : 0);

  const Index threads = UsefulThreads(context, kCostPerElement * static_cast<double>(rows * cols));
  ParallelFor(context, threads, slices * strips, [&](Index task) {
    const Index slice = task / strips, col = task % strips * kStripCols;
    const Index width = std::min(kStripCols, cols - col), end = std::min(rows, (slice + 1) * slice_rows);
    alignas(64) float strip[kStripRows * kStripCols];
    for (Index first = slice * slice_rows; first < end; first += kRowsPerSum) {
      alignas(64) float block_sums[kStripCols] = {};
      for (Index row = first; row < std::min(end, first + kRowsPerSum); row += kStripRows) {
        const Block block{row, col, std::min(kStripRows, end - row), width};
        kernels.pack.plain(from, block, {strip, kStripCols, kernels.tile_cols},
                           summing ? block_sums : nullptr);
        if (to.result.data) kernels.write_back(strip, kStripCols, block, to);
      }
      for (Index i = 0; summing && i < width; ++i) slice_sums[slice * cols + col + i] += block_sums[i];
    }
  });
  if (!summing) return;
  ParallelFor(context, 1, 1,
              [&](Index) { WriteSumOfSlices(kernels, slice_sums.data(), slices, cols, 0, cols, sums); });
}

}  // namespace jaxops
