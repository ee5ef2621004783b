// What attention's vector code provides. Like cpu/types.h, this header has no function bodies.
#pragma once

#include "cpu/dropout/kernels.h"
#include "cpu/kernels.h"

namespace jaxops {

// A key whose bias is at most kHidingBias is skipped, unless a row's largest score is under kFaintScore.
// jaxops/ops/attention/scores.py has the twins of these, and of the range of an exponential.
inline constexpr float kHidingBias = -0x1p29f, kFaintScore = -0x1p27f, kExponentRange = 88;

// What a masked score is: the fill, that plus the bias, or that plus the whole score.
enum class Masking : std::int32_t { kReplaces, kKeepsBias, kAdds };

// Booleans for a strip. `data` is null if there are none, and a step is 0 along a broadcast.
struct Flags {
  const std::uint8_t* data = nullptr;
  Index row_step = 0, col_step = 0;
};

// At most kMaxTileRows queries against at most kBlockCols keys. Every array starts at the strip's corner.
struct ScoreStrip {
  Index rows, cols, first_key;
  float scale, cap, fill;
  Masking masking;
  DType factor_dtype;  // What the weights and their gradients are rounded to, as factors of a product.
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

// A row's heaviest key, which jaxops/ops/attention/pivot.py explains.
struct Pivot {
  std::int32_t key = -1;  // Negative if there is none.
  float kept = 0;         // What dropout multiplies its weight by.
};

// The running softmax of some rows. The sums of exp(score - largest) leave out the pivot.
struct RunningRows {
  float* largest;
  Pivot* pivots;
  float* totals;  // kMaxWidth parts of each row's sum.
  float* values;
  Index stride, width;  // Of `values`.
};

// Where a row's output goes beyond `out_dtype`. If `remainder` is absent, nothing is written.
struct Remainder {
  DType out_dtype;
  Output remainder;
  float* unit;
};

// One row of what the forward gave, and of its cotangent.
struct OutputRow {
  Input out, remainder, dout;
  float unit;
  DType round_dout_to;
};

// What the backward knows of a row. Its weights are exp(score - largest - log_sum).
struct RowTerms {
  float largest, log_sum;
  float along;         // dout . out, the weighted mean of the weights' gradients.
  float pivot_excess;  // The pivot's gradient less that mean, if it is kept.
  float pivot_slope;   // The cap's.
  std::int32_t pivot;
  // By how much the products' gradients, as they are multiplied, miss their exact sum, and their squares'
  // sum.
  float leak, squares;
};

// Products and weights have the stride kLeftStride.
struct AttentionKernels {
  // Covers every key that a row sees. It starts at a multiple of kMaxWidth, and ends at one or at `cols`.
  Span (*seen_span)(const ScoreStrip& strip);
  // Turns products into exp(score - largest), with 0 for a new pivot, and brings the running sums to the new
  // `largest`. `values` are all of the head's.
  void (*accumulate)(const ScoreStrip& strip, float* products, const RunningRows& rows, const Source& values);
  // Makes the first row's `values` its output, and returns its total. It may leave 0 / 0 as 0.
  float (*finish)(const RunningRows& row, const Source& values, bool keeps_zeros, const Remainder& to);
  float (*dot)(Input a, Input b, DType round_to, Index count);
  // Sets `along` and `pivot_excess`.
  void (*measure)(const OutputRow& row, const Source& values, Index width, float keep_scale, RowTerms& terms);
  // Turns products into weights, and the weights' gradient into the products'. Adds to `dbias`, if present,
  // and with `notes_leaks` to each row's `leak` and `squares`.
  void (*differentiate)(const ScoreStrip& strip, RowTerms* rows, bool notes_leaks, float* products,
                        float* gradients, float* dbias, Index dbias_step);
  void (*undo_leak)(const RowTerms& terms, const Source& keys, Index width, float* dquery);
};

}  // namespace jaxops
