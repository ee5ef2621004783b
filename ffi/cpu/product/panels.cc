#include "cpu/product/panels.h"

#include <algorithm>

namespace jaxops {

LeftPanel Panels::NewLeft(Arena& arena, Index rows, Index depth) const {
  const Index step = RoundUp(rows, 4) * kLeftStride;
  return {arena.Take(step * CeilDiv(depth, DeepestBlock(micro_))), step};
}

RightPanel Panels::NewRight(Arena& arena, Index depth, Index cols) const {
  const Index step = RoundUp(Words(micro_, depth), 4) * micro_.tile_cols;
  return {arena.Take(step * RoundUp(cols, kMaxWidth) / micro_.tile_cols), step};
}

Sums Panels::NewSums(Arena& arena, Index rows, Index cols) {
  // Long rows are padded, which keeps them in different L1 sets.
  const Index stride = RoundUp(cols, kMaxWidth) + (cols >= kBlockDepth ? kLeftStride - kBlockDepth : 0);
  return {arena.Take(RoundUp(rows, 4) * stride), stride};
}

void Panels::Pack(const Source& from, Block block, bool is_depth_major, LeftPanel to) const {
  const Packers& packers = PackersFor(micro_, is_depth_major);
  Index &start = is_depth_major ? block.row : block.col, &depth = is_depth_major ? block.rows : block.cols;
  for (Index rest = depth; rest > 0; rest -= depth, start += depth, to.data += to.block_step) {
    depth = std::min(rest, DeepestBlock(micro_));
    (is_depth_major ? packers.transposed : packers.plain)(from, block,
                                                          {to.data, kLeftStride, micro_.tile_cols}, nullptr);
  }
}

void Panels::Pack(const Source& from, Block block, bool is_depth_major, RightPanel to) const {
  const Packers& packers = PackersFor(micro_, is_depth_major);
  (is_depth_major ? packers.plain : packers.transposed)(from, block,
                                                        {to.data, micro_.tile_cols, to.group_step}, nullptr);
}

LeftPanel Panels::AsLeft(Sums sums, Index rows, Index depth, LeftPanel spare) const {
  if (micro_.operands == DType::kF32) return {sums.data, 0};
  Pack(sums.AsSource(), {0, 0, rows, RoundUp(depth, kMaxWidth)}, false, spare);
  return spare;
}

RightPanel Panels::From(RightPanel panel, Index depth, Index col) const {
  return {panel.data + Words(micro_, depth) * micro_.tile_cols + col / micro_.tile_cols * panel.group_step,
          panel.group_step};
}

void Panels::Multiply(LeftPanel left, RightPanel right, Index rows, Index cols, Index depth, Sums to,
                      bool adds) const {
  const Index strips = CeilDiv(rows, micro_.tile_rows), width = RoundUp(cols, micro_.tile_cols);
  for (Index at = 0; at < depth; at += DeepestBlock(micro_), left.data += left.block_step, adds = true) {
    const Index packed = Words(micro_, std::min(DeepestBlock(micro_), depth - at));
    // The strips are equally tall, since a short one can't keep the multipliers busy.
    for (Index strip = 0; strip < strips; ++strip) {
      const Index row = rows * strip / strips, height = rows * (strip + 1) / strips - row;
      float* out = to.From(row).data;
      micro_.multiply({height, width, packed, left.From(row).data, From(right, at, 0).data, right.group_step,
                       adds ? out : nullptr, out, to.stride, false});
    }
  }
}

}  // namespace jaxops
