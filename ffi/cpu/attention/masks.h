// Which keys a query sees, and which weights it keeps, as rows of floats. The compiler vectorises the loops.
#pragma once

#include "cpu/attention/kernels.h"
#include "cpu/dropout/vector.h"
#include "cpu/vector/reductions.h"

namespace jaxops::JAXOPS_ISA::attention {

struct alignas(64) Row {
  float values[kBlockCols];
};

JAXOPS_INLINE Index Within(Index x, Index most) { return x < 0 ? 0 : Least(x, most); }
JAXOPS_INLINE Index WholeGroups(Index cols) { return (cols + kMaxWidth - 1) / kMaxWidth * kMaxWidth; }

// `value` from `first` to `end` - 1, and 0 in the rest of the strip's groups.
inline void Fill(float* __restrict to, Index cols, Index first, Index end, float value) {
  const int from = static_cast<int>(first), until = static_cast<int>(end);
  for (int i = 0, count = static_cast<int>(WholeGroups(cols)); i < count; ++i) {
    to[i] = (from <= i) & (i < until) ? value : 0;
  }
}

inline void ClearUnless(Flags flags, Index row, Index cols, float* __restrict to) {
  const std::uint8_t* __restrict from = flags.data + row * flags.row_step;
  if (flags.col_step) {
    for (Index i = 0; i < cols; ++i) to[i] *= from[i] != 0;
  } else if (!*from) {
    Fill(to, cols, 0, 0, 0);
  }
}

// Writes 1 for each key that a row sees, and 0 for the others. Returns false, instead, if it plainly sees
// all.
inline bool MarkSeen(const ScoreStrip& strip, Index row, float* __restrict seen) {
  const Index cols = strip.cols, first = Within(strip.first + row, cols);
  const Index end = Within(Least(strip.end + row, strip.length), cols);
  if (first == 0 && end == cols && !strip.mask.data && !strip.key_segments) return false;
  Fill(seen, cols, first, end, 1);
  if (strip.mask.data) ClearUnless(strip.mask, row, cols, seen);
  if (const std::uint32_t* __restrict segments = strip.key_segments) {
    const std::uint32_t own = strip.query_segments[row];
    for (Index i = 0; i < cols; ++i) seen[i] *= segments[i] == own;
  }
  return true;
}

// Writes what multiplies each weight. Returns false, instead, if there is no dropout.
inline bool MarkKept(const ScoreStrip& strip, Index row, float* kept) {
  if (!strip.keep.data && !strip.dropout.threshold && strip.dropout.scale == 1) return false;
  Fill(kept, strip.cols, 0, strip.cols, strip.dropout.scale);
  if (strip.keep.data) {
    ClearUnless(strip.keep, row, strip.cols, kept);
  } else {
    DropoutRow dropout = strip.dropout;
    dropout.row += static_cast<std::uint32_t>(row), dropout.scale = 1;
    DropRow(dropout, {kept}, {kept}, WholeGroups(strip.cols));
  }
  return true;
}

inline Span SeenSpan(const ScoreStrip& strip) {
  Span span{strip.cols, 0};
  Row seen;
  // Under a causal mask the last row sees the most, and under a padding mask any row does.
  for (Index row = strip.rows - 1; row >= 0 && (span.begin > 0 || span.end < strip.cols); --row) {
    if (!MarkSeen(strip, row, seen.values)) Fill(seen.values, strip.cols, 0, strip.cols, 1);
    ForEachGroup(strip.cols, [&](Index col, auto lanes) JAXOPS_LAMBDA {
      if (span.begin <= col && col < span.end) return;
      Floats sees = Load(seen.values + col);
      if (strip.bias.data) {
        sees = IfPositive(kHidingBias - Load(strip.bias, row * strip.bias_step + col, lanes), 0.0f, sees);
      }
      if (LargestLane(sees) == 0) return;
      const Index group = col / kMaxWidth * kMaxWidth;
      span.begin = Least(span.begin, group);
      if (col >= span.end) span.end = Least(group + kMaxWidth, strip.cols);
    });
  }
  return span;
}

}  // namespace jaxops::JAXOPS_ISA::attention
