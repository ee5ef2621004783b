// What attention's vector code provides. Like cpu/types.h, this header has no function bodies.
#pragma once

#include "cpu/dropout/kernels.h"
#include "cpu/kernels.h"

namespace jaxops {

// A key whose bias is at most kHidingBias is skipped, unless a row's largest score is under kFaintScore.
// jaxops/ops/attention/scores.py has the twins of these, and of the range of an exponential.
inline constexpr float kHidingBias = -0x1p29f, kFaintScore = -0x1p27f, kExponentRange = 88;

// Booleans for a strip. `data` is null if there are none, and a step is 0 along a broadcast.
struct Flags {
  const std::uint8_t* data = nullptr;
  Index row_step = 0, col_step = 0;
};

// At most kMaxTileRows queries against at most kBlockCols keys. Every array starts at the strip's corner.
struct ScoreStrip {
  Index rows, cols;
  float scale, cap, fill;
  // The first row sees from `first` to `end` - 1, and each other one key further on. None sees from `length`
  // on.
  Index first, end, length;
  Input bias;
  Index bias_step;
  Flags mask;
  const std::uint32_t *query_segments, *key_segments;
  // Weights are dropped where `keep` is false, or else by `dropout` if its threshold isn't 0. It has the
  // scale.
  Flags keep;
  DropoutRow dropout;
};

struct Span {
  Index begin, end;
};

// For each row. Its weights are exp(score - shift - log_sum), and `along` is its dout . out.
struct RowConstants {
  const float *shift, *log_sum, *along;
};

// Products and weights have the stride kLeftStride.
struct AttentionKernels {
  // Covers every key that a row sees. It starts at a multiple of kMaxWidth, and ends at one or at `cols`.
  Span (*seen_span)(const ScoreStrip& strip);
  // Turns products into exp(score - largest), and brings each row's running values to its new `largest`.
  // A row has kMaxWidth parts of its sum of exponentials, and `width` sums of values.
  void (*accumulate)(const ScoreStrip& strip, float* products, float* largest, float* totals, float* values,
                     Index stride, Index width);
  // Divides a row of values by the sum of its totals, and returns that. It may leave 0 / 0 as 0.
  float (*normalise)(const float* totals, float* values, Index width, bool keeps_zeros);
  float (*dot)(Input a, DType round_a_to, Input b, Index count);
  // The mean of the rows' squared distances from their mean.
  float (*spread)(const Source& values, Index rows, Index cols);
  // Turns products into weights, and the weights' gradient into the products'. Adds to `dbias`, if present.
  void (*differentiate)(const ScoreStrip& strip, RowConstants rows, float* products, float* gradients,
                        float* dbias, Index dbias_step);
};

}  // namespace jaxops
