#include "cpu/product/tile.h"

#include <algorithm>

#include "cpu/product/ahead.h"
#include "cpu/product/maker.h"

namespace jaxops {
namespace {

Factor Item(Factor factor, Index item) {
  Source& source = factor.source;
  source.values = From(source.values, item * factor.batch_stride);
  source.preactivation = From(source.preactivation, item * factor.batch_stride);
  return factor;
}

// It grows to the widest block that this thread has had made.
float* ThreadStage(std::size_t count) {
  struct alignas(64) Line {
    float values[16];
  };
  thread_local std::vector<Line> stage;
  if (16 * stage.size() < count) stage.resize(CeilDiv(count, 16));
  return reinterpret_cast<float*>(stage.data());
}

// Where sums go if there is no epilogue.
struct Totals {
  float* data = nullptr;
  Index stride = 0;
  bool adds = false;
};

// Cuts a side into the fewest blocks of at most `largest`, all about as long.
Index EvenBlock(Index size, Index largest) {
  size = std::max<Index>(size, 1);
  return RoundUp(CeilDiv(size, CeilDiv(size, largest)), kMaxWidth);
}

Block Transposed(Block block) { return {block.col, block.row, block.cols, block.rows}; }

// The rows of a block that one strip fetches, if `later` more strips follow it. The last ones do the
// fetching, so that the rows are still in cache when they are packed.
Block ShareOf(Block block, Index later) {
  constexpr Index kRows = 4;
  const Index end = std::max<Index>(block.rows - later * kRows, 0), begin = std::max<Index>(end - kRows, 0);
  return {block.row + begin, block.col, end - begin, block.cols};
}

class Multiplier {
 public:
  // The buffers are those that TileScratchBytes counts.
  Multiplier(const Kernels& kernels, const Tile& tile, float* scratch)
      : kernels_(kernels),
        micro_(SelectMicrokernel(kernels, tile.compute)),
        tile_(tile),
        right_(scratch),
        strip_(right_ + kBlockDepth * kBlockCols),
        block_sums_(strip_ + kMaxTileRows * kBlockCols),
        left_(block_sums_ + kBlockCols + RoundUp(tile.block.rows, kMaxWidth)),
        running_(left_ + RoundUp(tile.block.rows, kMaxWidth) * kLeftStride),
        block_depth_(tile.block_depth ? tile.block_depth : BlockDepth(micro_, tile.end - tile.begin)),
        block_cols_(EvenBlock(tile.block.cols, kBlockCols)) {}

  void Run(Index item, const TileEpilogue& epilogue, Totals totals = {}) const {
    const Factor a = Item(tile_.left, item), b = Item(tile_.right, item);
    const Block block = tile_.block;
    // Unless it has to be transposed, each strip of the left factor is packed just before its first use,
    // so that it is read from L1. It is kept only if a later block of columns needs it.
    const bool by_strips = !a.depth_major;
    const Index left_stride = by_strips && block.cols <= kBlockCols ? 0 : kLeftStride;

    Index at = tile_.begin;
    do {
      const Index depth = std::min(block_depth_, tile_.end - at);
      const bool first = at == tile_.begin, last = at + depth == tile_.end;
      if (!by_strips) PackLeft(a, {block.row, at, block.rows, depth}, left_, a.sums);
      for (Index offset = 0; offset < block.cols; offset += block_cols_) {
        const Index cols = std::min(block_cols_, block.cols - offset);
        const Index width = RoundUp(cols, micro_.tile_cols);
        PackRight(b, {at, block.col + offset, depth, cols}, b.sums ? b.sums + offset : nullptr);
        for (Index r = 0; r < block.rows; r += micro_.tile_rows) {
          const Index rows = std::min(micro_.tile_rows, block.rows - r);
          float* left = left_ + r * left_stride;
          if (by_strips && offset == 0) PackLeft(a, {block.row + r, at, rows, depth}, left, nullptr);
          float* running = first && last ? nullptr : running_ + offset * block.rows + r * width;
          Strip strip{rows,
                      width,
                      Words(micro_, depth),
                      left,
                      right_,
                      GroupStep(depth),
                      first ? nullptr : running,
                      last ? strip_ : running,
                      width,
                      left_stride != 0};
          if (totals.data) {
            strip.stride = totals.stride;
            strip.out = totals.data + (block.row + r) * totals.stride + block.col + offset;
            strip.carry = first && !totals.adds ? nullptr : strip.out;
          }
          Ahead ahead;
          LookAhead(a, b, {at, offset, depth, cols}, r, ahead);
          ahead.GiveTo(strip);
          micro_.multiply(strip);
          if (last && !totals.data)
            epilogue(item, {block.row + r, block.col + offset, rows, cols}, strip_, width);
        }
      }
      at += depth;
    } while (at < tile_.end);
  }

 private:
  // What is packed next, while the strip at row `r` of the tile multiplies this block of the right factor.
  void LookAhead(const Factor& a, const Factor& b, Block now, Index r, Ahead& ahead) const {
    const Block block = tile_.block;
    const Index height = micro_.tile_rows, later = (block.rows - r - 1) / height;
    if (!a.depth_major && now.col == 0) {
      ahead.Add(a.source, {block.row + r + height + kPrefetchRows, now.row, height, now.rows});
    }
    const bool is_last = now.col + now.cols == block.cols;
    const Index at = is_last ? now.row + now.rows : now.row, offset = is_last ? 0 : now.col + now.cols;
    const Index depth = std::min(block_depth_, tile_.end - at);
    if (depth <= 0) return;
    const Block right{at, block.col + offset, depth, std::min(block_cols_, block.cols - offset)};
    ahead.Add(b.source, ShareOf(b.depth_major ? right : Transposed(right), later));
    if (a.depth_major && is_last) ahead.Add(a.source, ShareOf({at, block.row, depth, block.rows}, later));
  }

  // Groups are spaced for the depth rounded up, which transposing writes.
  Index GroupStep(Index depth) const { return RoundUp(Words(micro_, depth), 4) * micro_.tile_cols; }

  void PackLeft(const Factor& factor, Block block, float* left, double* sums) const {
    Pack(factor, factor.depth_major, block, {left, kLeftStride, micro_.tile_cols}, sums);
  }

  void PackRight(const Factor& factor, Block block, double* sums) const {
    Pack(factor, !factor.depth_major, block, {right_, micro_.tile_cols, GroupStep(block.rows)}, sums);
  }

  void Pack(const Factor& factor, bool transposed, Block block, Packed to, double* sums) const {
    if (transposed) block = Transposed(block);
    if (sums) std::fill_n(block_sums_, RoundUp(block.cols, kMaxWidth), 0.0f);
    const Packers& pack = PackersFor(micro_, factor.depth_major);
    if (factor.source.maker) {
      PackAsMade(factor, transposed, block, to, sums ? block_sums_ : nullptr);
    } else {
      (transposed ? pack.transposed : pack.plain)(factor.source, block, to, sums ? block_sums_ : nullptr);
    }
    for (Index i = 0; sums && i < block.cols; ++i) sums[i] += block_sums_[i];
  }

  // A few stored rows at a time, which stay in cache between their making and their packing.
  void PackAsMade(const Factor& factor, bool transposed, Block block, Packed to, float* sums) const {
    const Source& source = factor.source;
    const Packers& pack = PackersFor(micro_, factor.depth_major);
    const Index per_word = factor.depth_major ? micro_.per_word : 1;
    const Index step = transposed ? micro_.tile_cols * per_word : kMaxTileRows;
    const Index stride = RoundUp(block.cols, kMaxWidth) + 16;
    float* const stage = ThreadStage(step * stride);
    const Source made{{stage}, stride, source.round_to, Activation::kIdentity, {}};
    for (Index row = 0; row < block.rows; row += step) {
      const Index rows = std::min(step, block.rows - row);
      source.maker->Make(
          kernels_, {source.origin_row + block.row + row, source.origin_col + block.col, rows, block.cols},
          stage, stride);
      (transposed ? pack.transposed : pack.plain)(made, {0, 0, rows, block.cols}, to, sums);
      to.data += transposed ? to.group_step : step / per_word * to.row_step;
    }
  }

  const Kernels& kernels_;
  const Microkernel& micro_;
  const Tile& tile_;
  float *const right_, *const strip_, *const block_sums_, *const left_, *const running_;
  const Index block_depth_, block_cols_;
};

}  // namespace

Index BlockDepth(const Microkernel& micro, Index depth) { return EvenBlock(depth, DeepestBlock(micro)); }

void MultiplyTile(const Kernels& kernels, const Tile& tile, void* scratch, const TileEpilogue& epilogue) {
  const Multiplier multiplier(kernels, tile, static_cast<float*>(scratch));
  for (Index item = 0; item < tile.batch; ++item) multiplier.Run(item, epilogue);
}

void MultiplyTileInto(const Kernels& kernels, const Tile& tile, void* scratch, float* to, Index stride,
                      bool adds) {
  if (tile.block.cols % SelectMicrokernel(kernels, tile.compute).tile_cols == 0) {
    return Multiplier(kernels, tile, static_cast<float*>(scratch)).Run(0, {}, {to, stride, adds});
  }
  const Sink sink{{to}, stride, {}, {adds ? to : nullptr}, Activation::kIdentity, {}};
  MultiplyTile(kernels, tile, scratch, [&](Index, Block strip, float* sums, Index step) {
    kernels.write_back(sums, step, strip, sink);
  });
}

}  // namespace jaxops
