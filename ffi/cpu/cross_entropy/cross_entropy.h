// A product and the statistics of its softmax, a chunk of tokens at a time.
// jaxops/ops/cross_entropy/stages.py says what the arrays mean.
#pragma once

#include "cpu/cross_entropy/kernels.h"
#include "cpu/parallel.h"
#include "cpu/product/maker.h"

namespace jaxops {

// The most tokens in a chunk: dw's product then has one block of depth, in pairs.
// jaxops/ops/cross_entropy/cpu.py has the twins of these two.
inline constexpr Index kMaxChunkRows = 2 * kBlockDepth;
// The vocabulary is cut into blocks that are no wider.
inline constexpr Index kMaxBlockWidth = 512;

// Every float pointer may be null, for an array that is absent.
struct CrossEntropy {
  Index m = 0, k = 0, n = 0;
  bool transpose_w = false;
  DType compute = DType::kF32;
  Input x, w;
  Head head;
  const std::uint32_t *labels = nullptr, *is_wanted = nullptr;
  const float *per_lse = nullptr, *per_picked = nullptr, *per_mean = nullptr, *per_square = nullptr;
  const float* per_largest = nullptr;

  float *loss = nullptr, *largest = nullptr, *log_sum = nullptr, *picked = nullptr, *mean = nullptr;
  std::uint32_t* argmax = nullptr;
  float *dx = nullptr, *dw = nullptr, *dbias = nullptr;

  // These fix the order of every sum.
  Index chunk_rows = 1, slices = 1;
  // Scratch for any gradient: [chunk_rows, n rounded up to kMaxBlockWidth]. For dx: [slices, chunk_rows, k].
  float *logits = nullptr, *partial_dx = nullptr;
  const Maker* w_maker = nullptr;  // If present, it stands in for w.
};

void RunCrossEntropy(const Context& context, const CrossEntropy& job);

}  // namespace jaxops
