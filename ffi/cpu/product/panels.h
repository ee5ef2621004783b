// Products of factors that are packed once and multiplied many times, as attention's tiles are. A caller may
// multiply any part of them, and fill one in parts.
#pragma once

#include "cpu/product/tile.h"

namespace jaxops {

// Hands out floats that start on cache lines. Without memory, it only counts them.
class Arena {
 public:
  explicit Arena(void* memory = nullptr) : memory_(static_cast<float*>(memory)) {}

  float* Take(Index count) {
    const Index at = taken_;
    taken_ += RoundUp(count, 16);
    return memory_ ? memory_ + at : nullptr;
  }
  std::size_t bytes() const { return sizeof(float) * taken_; }

 private:
  float* memory_;
  Index taken_ = 0;
};

// Rows of stride kLeftStride. A deeper factor goes on in further blocks of such rows.
struct LeftPanel {
  float* data;
  Index block_step;

  LeftPanel From(Index row) const { return {data + row * kLeftStride, block_step}; }
};

struct RightPanel {
  float* data;
  Index group_step;
};

// Float32 sums, with room in each row up to a multiple of kMaxWidth.
struct Sums {
  float* data;
  Index stride;

  Sums From(Index row, Index col = 0) const { return {data + row * stride + col, stride}; }
  Source AsSource() const { return {{data}, stride, DType::kF32, Activation::kIdentity, {}}; }
};

class Panels {
 public:
  Panels(const Kernels& kernels, DType compute) : micro_(SelectMicrokernel(kernels, compute)) {}

  LeftPanel NewLeft(Arena& arena, Index rows, Index depth) const;
  RightPanel NewRight(Arena& arena, Index depth, Index cols) const;
  static Sums NewSums(Arena& arena, Index rows, Index cols);

  // `block` is of the matrix as it is stored. If that `is_depth_major`, its rows run along the contraction.
  void Pack(const Source& from, Block block, bool is_depth_major, LeftPanel to) const;
  void Pack(const Source& from, Block block, bool is_depth_major, RightPanel to) const;
  // Sums whose stride is kLeftStride are a left factor as they are. If they must be rounded, they go to
  // `spare`.
  LeftPanel AsLeft(Sums sums, Index rows, Index depth, LeftPanel spare) const;

  // `depth` is even, and `col` a multiple of kMaxWidth.
  RightPanel From(RightPanel panel, Index depth, Index col) const;

  // Sets `to`, or `adds` to it.
  void Multiply(LeftPanel left, RightPanel right, Index rows, Index cols, Index depth, Sums to,
                bool adds) const;

 private:
  const Microkernel& micro_;
};

}  // namespace jaxops
