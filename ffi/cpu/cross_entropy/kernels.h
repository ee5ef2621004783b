// What the cross-entropy's vector code provides. Like cpu/types.h, this header has no function bodies.
#pragma once

#include "cpu/types.h"

namespace jaxops {

// Makes logits of u = x @ w + bias: cap * tanh(scale * u), or scale * u if cap is 0.
struct Head {
  Input bias;
  float scale = 1, cap = 0;
  bool rules_out = false;  // Whether a bias of -inf gives -inf even under a cap.
};

// What is known of one token's logits, from some of the vocabulary.
struct Tally {
  double exponentials = 0, total = 0;  // Both are of each logit less `largest`.
  Index count = 0;
  // It starts finite, so that logits of -inf have exponentials of 0.
  float largest = -__FLT_MAX__;
  float picked = 0;
  Index argmax = -1;  // The first NaN, or else the first largest. Negative while all are -inf.
};

// The gradient of one token's logits: softmax * exp(logit - largest) + even, plus `picked` at its label.
struct Slopes {
  float largest, softmax, picked, even;
};

struct CrossEntropyKernels {
  // Makes logits of a strip of sums, and adds them to the tallies. `labels` and `tallies` start at the
  // strip's first row. `logits` receives them, with rows that are `logits_stride` apart, which may be 0.
  void (*tally)(const Head& head, const float* sums, Index stride, Block strip, const std::uint32_t* labels,
                bool finds_argmax, Tally* tallies, float* logits, Index logits_stride);
  // The gradient of u for a block of logits, whose rows are `stride` apart, as are those of `to`. Unless it
  // is null, `column_sums` receives its sums over the rows, which are taken before any rounding.
  void (*differentiate)(const Head& head, const float* logits, Index stride, Block block,
                        const std::uint32_t* labels, const Slopes* slopes, Output to, float* column_sums);
};

}  // namespace jaxops
