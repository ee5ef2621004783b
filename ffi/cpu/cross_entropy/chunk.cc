#include "cpu/cross_entropy/chunk.h"

#include <algorithm>
#include <cmath>
#include <cstring>

#include "cpu/slices.h"

namespace jaxops {
namespace {

constexpr Index kMaxTallySlices = 128;
// A task of the backward takes at most this much of K, so that its part of dx stays in cache.
constexpr Index kMaxTaskDepth = 768;
constexpr std::size_t kGradientBytes = sizeof(float) * kMaxChunkRows * kMaxBlockWidth;
static_assert(kGradientBytes + TileScratchBytes(kMaxTaskDepth, kMaxBlockWidth) <= kScratchBytes);

// A small vocabulary has narrower blocks, so that threads can share it.
Index BlockWidth(Index n) {
  Index width = kMaxBlockWidth;
  while (width > 128 && n < 4 * width) width /= 2;
  return width;
}

void Merge(Tally& tally, const Tally& later) {
  const bool grows = later.largest > tally.largest;
  if (!std::isnan(tally.exponentials) && (grows || std::isnan(later.exponentials)))
    tally.argmax = later.argmax;
  const double largest = grows ? later.largest : tally.largest;
  tally.exponentials = tally.exponentials * std::exp(tally.largest - largest) +
                       later.exponentials * std::exp(later.largest - largest);
  tally.total += later.total + (tally.largest - largest) * static_cast<double>(tally.count) +
                 (later.largest - largest) * static_cast<double>(later.count);
  tally.count += later.count;
  tally.largest = static_cast<float>(largest);
  tally.picked += later.picked;
}

Factor Matrix(Input values, Index stride, DType round_to, bool depth_major) {
  return {{values, stride, round_to, Activation::kIdentity, {}}, depth_major};
}

// The same matrix from this element of its depth on.
Factor Shifted(Factor factor, Index depth) {
  factor.source = factor.depth_major ? From(factor.source, depth, 0) : From(factor.source, 0, depth);
  return factor;
}

}  // namespace

Chunk::Chunk(const Context& context, const CrossEntropy& job, const Index* tokens, Index rows)
    : context_(context),
      job_(job),
      tokens_(tokens),
      rows_(rows),
      width_(BlockWidth(job.n)),
      blocks_(CeilDiv(job.n, width_)),
      threads_(UsefulThreads(context, static_cast<double>(rows) * job.n * (job.k + 32))),
      x_(Bytes(job.x.dtype, rows * job.k)),
      labels_(rows) {
  const Index bytes = Bytes(job.x.dtype, job.k);
  for (Index row = 0; row < rows; ++row) {
    if (bytes) std::memcpy(&x_[row * bytes], From(job.x, tokens[row] * job.k).data, bytes);
    labels_[row] = job.labels[tokens[row]];
  }
}

Block Chunk::BlockAt(Index block) const {
  return {0, block * width_, rows_, std::min(width_, job_.n - block * width_)};
}

Factor Chunk::X(bool depth_major) const {
  return Matrix({x_.data(), job_.x.dtype}, job_.k, job_.compute, depth_major);
}

Factor Chunk::W(bool depth_major) const {
  Factor w = Matrix(job_.w, job_.transpose_w ? job_.k : job_.n, job_.compute, depth_major);
  w.source.maker = job_.w_maker;
  return w;
}

Tile Chunk::Product(Factor left, Factor right, Block block, Index depth) const {
  return {left, right, block, 0, depth, 1, job_.compute};
}

std::vector<Tally> Chunk::Forward(bool keeps_logits) const {
  const Index slices = std::min(blocks_, kMaxTallySlices);
  std::vector<Tally> tallies(slices * rows_);
  ParallelFor(context_, threads_, slices, [&](Index slice) {
    alignas(64) float one_row[kBlockCols];
    for (Index block = blocks_ * slice / slices; block < blocks_ * (slice + 1) / slices; ++block) {
      const auto tally = [&](Index, Block strip, float* sums, Index stride) {
        float* logits = keeps_logits ? LogitsOf(block) + strip.row * width_ + strip.col % width_ : one_row;
        context_.kernels.cross_entropy->tally(job_.head, sums, stride, strip, &labels_[strip.row],
                                              job_.argmax, &tallies[slice * rows_ + strip.row], logits,
                                              keeps_logits ? width_ : 0);
      };
      MultiplyTile(context_.kernels, Product(X(false), W(!job_.transpose_w), BlockAt(block), job_.k),
                   ThreadScratch(), tally);
    }
  });
  ParallelFor(context_, threads_, threads_, [&](Index part) {
    for (Index row = rows_ * part / threads_; row < rows_ * (part + 1) / threads_; ++row) {
      for (Index slice = 1; slice < slices; ++slice) Merge(tallies[row], tallies[slice * rows_ + row]);
    }
  });
  tallies.resize(rows_);
  return tallies;
}

// The gradient of a block of logits goes no further than L2. This covers from ... to - 1 of K.
void Chunk::BackwardBlock(const Slopes* slopes, Index block, Index from, Index to, float* dx, bool starts_dx,
                          bool starts_dw) const {
  const Block at = BlockAt(block);
  const Output dz{ThreadScratch(), SelectMicrokernel(context_.kernels, job_.compute).operands};
  void* scratch = static_cast<char*>(dz.data) + kGradientBytes;
  alignas(64) float dbias[kMaxBlockWidth];
  const bool sums_columns = job_.dbias && from == 0;
  context_.kernels.cross_entropy->differentiate(job_.head, LogitsOf(block), width_, at, labels_.data(),
                                                slopes, dz, sums_columns ? dbias : nullptr);
  for (Index i = 0; sums_columns && i < at.cols; ++i) {
    job_.dbias[at.col + i] = starts_dw ? dbias[i] : job_.dbias[at.col + i] + dbias[i];
  }
  if (from == to) return;
  const auto add_to = [&](float* sums, Index stride, bool starts, const Tile& tile) {
    MultiplyTileInto(context_.kernels, tile, scratch, sums, stride, !starts);
  };

  const Factor by_tokens = Matrix({dz.data, dz.dtype}, width_, DType::kF32, true);
  if (job_.dw && job_.transpose_w) {
    add_to(job_.dw + at.col * job_.k, job_.k, starts_dw,
           Product(by_tokens, X(true), {0, from, at.cols, to - from}, rows_));
  } else if (job_.dw) {
    add_to(job_.dw + at.col, job_.n, starts_dw,
           Product(X(true), by_tokens, {from, 0, to - from, at.cols}, rows_));
  }
  if (job_.dx) {
    const Factor by_words = Matrix({dz.data, dz.dtype}, width_, DType::kF32, false);
    const Factor w = Shifted(W(job_.transpose_w), at.col);
    add_to(dx, job_.k, starts_dx, Product(by_words, w, {0, from, rows_, to - from}, at.cols));
  }
}

void Chunk::Backward(const std::vector<Slopes>& slopes, bool is_first) const {
  const Index slices = std::min(blocks_, job_.slices);
  const Index parts = job_.dx || job_.dw ? std::max<Index>(1, CeilDiv(job_.k, kMaxTaskDepth)) : 1;
  const Index depth = RoundUp(CeilDiv(job_.k, parts), kMaxWidth);
  ParallelFor(context_, threads_, slices * parts, [&](Index task) {
    const Index slice = task / parts, first = blocks_ * slice / slices;
    const Index from = std::min(task % parts * depth, job_.k), to = std::min(from + depth, job_.k);
    float* dx = job_.dx ? job_.partial_dx + slice * rows_ * job_.k : nullptr;
    for (Index block = first; block < blocks_ * (slice + 1) / slices; ++block) {
      BackwardBlock(slopes.data(), block, from, to, dx, block == first, is_first);
    }
  });
  if (job_.dx) WriteDx(slices);
}

void Chunk::WriteDx(Index slices) const {
  const Sink sink{{job_.dx}, job_.k, {}, {}, Activation::kIdentity, {}};
  ParallelFor(context_, threads_, threads_, [&](Index part) {
    for (Index row = rows_ * part / threads_; row < rows_ * (part + 1) / threads_; ++row) {
      WriteSumOfSlices(context_.kernels, job_.partial_dx + row * job_.k, slices, rows_ * job_.k, tokens_[row],
                       job_.k, sink);
    }
  });
}

}  // namespace jaxops
