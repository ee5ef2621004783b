// The three products of one chunk of tokens. Only its logits are ever stored.
#pragma once

#include <vector>

#include "cpu/cross_entropy/cross_entropy.h"
#include "cpu/product/tile.h"

namespace jaxops {

class Chunk {
 public:
  // Copies the rows of x that `tokens` lists.
  Chunk(const Context& context, const CrossEntropy& job, const Index* tokens, Index rows);

  // Each token's tally of the whole vocabulary.
  std::vector<Tally> Forward(bool keeps_logits) const;
  // Writes the tokens' rows of dx. Adds to dw and dbias, or sets them if this `is_first`.
  void Backward(const std::vector<Slopes>& slopes, bool is_first) const;

 private:
  Block BlockAt(Index block) const;
  float* LogitsOf(Index block) const { return job_.logits + block * rows_ * width_; }
  Factor X(bool depth_major) const;
  Factor W(bool depth_major) const;
  Tile Product(Factor left, Factor right, Block block, Index depth) const;
  void BackwardBlock(const Slopes* slopes, Index block, Index from, Index to, float* dx, bool starts_dx,
                     bool starts_dw) const;
  void WriteDx(Index slices) const;

  const Context& context_;
  const CrossEntropy& job_;
  const Index* const tokens_;
  const Index rows_;
  const Index width_, blocks_, threads_;
  std::vector<char> x_;
  std::vector<std::uint32_t> labels_;
};

}  // namespace jaxops
