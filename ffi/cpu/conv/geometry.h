// Cuts a convolution, or its input's gradient, into plain correlations, and those into boxes.
#pragma once

#include <array>
#include <vector>

#include "cpu/arrays.h"

namespace jaxops {

// The batch, and then three spatial axes.
inline constexpr int kImageAxes = 4;
using Point = std::array<Index, kImageAxes>;

// Output o reads input i through tap t if o * stride + t * dilation - padding == i * spacing.
struct Window {
  Index inputs = 1, outputs = 1, taps = 1;
  Index stride = 1, padding = 0, dilation = 1, spacing = 1;

  // The same pairs, from the outputs to the inputs.
  Window Transposed() const { return {outputs, inputs, taps, spacing, -padding, -dilation, stride}; }
};

using Windows = std::array<Window, kImageAxes>;

// Places first, first + step, ... of an axis that has `size`. They may run past either end.
struct Places {
  Index size, first, step;
};

struct Tap {
  Index index, offset;
};

// Along one axis, the outputs that use the same taps. Number o of them reads number o * stride + offset of
// the `inputs`.
struct Line {
  Index count, stride;
  Places outputs, inputs;
  std::vector<Tap> taps;
  Index span;  // One more than the largest offset.

  Index Reads(Index length) const { return (length - 1) * stride + span; }
};

using Phase = std::array<Line, kImageAxes>;

// Each output is in one. So is each tap that meets any input.
std::vector<Phase> PhasesOf(const Windows& windows);

inline Index Volume(const Point& extent) { return extent[0] * extent[1] * extent[2] * extent[3]; }

// Some of a phase's outputs.
struct Box {
  Point start, extent;
};

// How many inputs a box reads, along each axis.
Point ReadBy(const Phase& phase, const Point& extent);

// Equal boxes that cover a phase, less what the last ones lack.
class Boxes {
 public:
  // As far as halving helps, each has at most so many outputs, and reads at most so many inputs.
  Boxes(const Phase& phase, Index most_outputs, Index most_inputs);

  Index count() const { return Volume(counts_); }
  const Point& extent() const { return extent_; }
  Box operator[](Index number) const;

 private:
  Point whole_, extent_, counts_;
};

// A phase's taps: each one's number in the kernel, and its offset in a box that reads so many inputs.
std::vector<Tap> TapsOf(const Phase& phase, const Windows& windows, const Point& read);

// Calls visit(point) for each row of a box, whose last coordinate is 0.
template <typename Visit>
void ForEachRow(const Point& extent, Visit visit) {
  for (Index n = 0; n < extent[0]; ++n) {
    for (Index z = 0; z < extent[1]; ++z) {
      for (Index y = 0; y < extent[2]; ++y) visit(Point{n, z, y, 0});
    }
  }
}

// Where the window of a box's output starts, among the inputs that the box reads.
inline Index WindowStart(const Phase& phase, const Point& read, const Point& output) {
  Index at = 0;
  for (int axis = 0; axis < kImageAxes; ++axis) at = at * read[axis] + output[axis] * phase[axis].stride;
  return at;
}

}  // namespace jaxops
