// One tile of a matrix product, on the calling thread. Threaded products are made of these, and so can any
// kernel be that does more with its sums than store them.
#pragma once

#include <cstddef>
#include <functional>

#include "cpu/product/microkernel.h"

namespace jaxops {

struct Factor {
  Source source;  // Its stride may exceed its width, as for one head of [tokens, heads, size].
  // Whether the stored rows run along the contraction: [depth, rows] or [depth, cols].
  bool depth_major = false;
  Index batch_stride = 0;  // In elements. With 0, the whole batch shares one matrix.
  // If present, the factor's sums along the contraction are added to it: one for each of the tile's rows, or
  // columns. Needs depth_major.
  double* sums = nullptr;
};

// `block` of left[rows, depth] @ right[depth, cols], over depths begin ... end - 1, for each of a batch.
struct Tile {
  Factor left, right;
  Block block{};
  Index begin = 0, end = 0;
  Index batch = 1;
  DType compute = DType::kF32;  // Its microkernel may round both factors to this.
  // With `begin`, this alone fixes the order of each sum. 0 stands for the BlockDepth of end - begin.
  Index block_depth = 0;
};

// Cuts a contraction into the fewest blocks that can be packed, all about as deep.
Index BlockDepth(const Microkernel& micro, Index depth);

// Gets each finished strip while it is in L1: at most tile_rows x kBlockCols float32 sums, whose rows are
// `stride` apart. It may change them, and read each row up to a multiple of kMaxWidth. Within an item of the
// batch, strips come column block by column block, from the top down.
using TileEpilogue = std::function<void(Index item, Block strip, float* sums, Index stride)>;

// What MultiplyTile needs at most, if the contraction takes `several_blocks`. It is a multiple of 64.
constexpr std::size_t TileScratchBytes(Index rows, Index cols, bool several_blocks = true) {
  const Index tall = RoundUp(rows, kMaxWidth), running = several_blocks ? rows * RoundUp(cols, kMaxWidth) : 0;
  return sizeof(float) * ((kBlockDepth + kMaxTileRows + 1) * kBlockCols + tall * (1 + kLeftStride) + running);
}

// It allocates only for a Maker. `scratch` is aligned to 64 bytes. The epilogue may multiply another tile, in
// other scratch. An empty contraction gives zeros.
void MultiplyTile(const Kernels& kernels, const Tile& tile, void* scratch, const TileEpilogue& epilogue);

// Sets the tile's block of a float32 matrix, or `adds` to it. The sums go there straight from the registers.
void MultiplyTileInto(const Kernels& kernels, const Tile& tile, void* scratch, float* to, Index stride,
                      bool adds);

}  // namespace jaxops
