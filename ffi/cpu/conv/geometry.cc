#include "cpu/conv/geometry.h"

#include <algorithm>
#include <numeric>

namespace jaxops {
namespace {

Line LineFrom(const Window& window, Index first, Index period) {
  const Index stride = window.stride * period / window.spacing;
  Line line{CeilDiv(window.outputs - first, period),
            1,
            {window.outputs, first, period},
            {window.inputs, 0, stride},
            {},
            1};
  for (Index tap = 0; tap < window.taps; ++tap) {
    const Index place = first * window.stride + tap * window.dilation - window.padding;
    if (place % window.spacing == 0) line.taps.push_back({tap, place / window.spacing});
  }
  if (line.taps.empty()) return line;
  if (window.dilation < 0) std::reverse(line.taps.begin(), line.taps.end());
  // Inputs that no tap meets are skipped, as under a strided kernel of size 1.
  Places& inputs = line.inputs;
  inputs.first = line.taps.front().offset;
  for (const Tap& tap : line.taps) inputs.step = std::gcd(inputs.step, tap.offset - inputs.first);
  for (Tap& tap : line.taps) tap.offset = (tap.offset - inputs.first) / inputs.step;
  line.stride = stride / inputs.step, line.span = line.taps.back().offset + 1;
  return line;
}

}  // namespace

std::vector<Phase> PhasesOf(const Windows& windows) {
  std::vector<Phase> phases(1);
  for (int axis = 0; axis < kImageAxes; ++axis) {
    const Window& window = windows[axis];
    const Index period = window.spacing / std::gcd(window.spacing, window.stride);
    std::vector<Phase> longer;
    for (Index first = 0; first < std::min(period, window.outputs); ++first) {
      const Line line = LineFrom(window, first, period);
      for (const Phase& phase : phases) longer.emplace_back(phase)[axis] = line;
    }
    phases = std::move(longer);
  }
  return phases;
}

Point ReadBy(const Phase& phase, const Point& extent) {
  Point read;
  for (int axis = 0; axis < kImageAxes; ++axis) read[axis] = phase[axis].Reads(extent[axis]);
  return read;
}

Boxes::Boxes(const Phase& phase, Index most_outputs, Index most_inputs) {
  // Rows are best kept whole, until they are this many times as long as another side.
  constexpr Index kRowPreference = 8;
  for (int axis = 0; axis < kImageAxes; ++axis) extent_[axis] = whole_[axis] = phase[axis].count;
  while (Volume(extent_) > most_outputs || Volume(ReadBy(phase, extent_)) > most_inputs) {
    // The axis whose halves overlap least.
    int best = -1;
    double longest = 0;
    for (int axis = 0; axis < kImageAxes; ++axis) {
      const Line& line = phase[axis];
      if (extent_[axis] == 1 || extent_[axis] * line.stride < line.span) continue;
      const double overlap = std::max<double>(line.span - line.stride, axis ? 0.5 : 1e-9);
      const double length =
          extent_[axis] * line.stride / overlap / (axis == kImageAxes - 1 ? kRowPreference : 1);
      if (length > longest) longest = length, best = axis;
    }
    if (best < 0) break;
    extent_[best] = CeilDiv(extent_[best], 2);
  }
  for (int axis = 0; axis < kImageAxes; ++axis) counts_[axis] = CeilDiv(whole_[axis], extent_[axis]);
}

Box Boxes::operator[](Index number) const {
  Box box;
  for (int axis = kImageAxes - 1; axis >= 0; number /= counts_[axis--]) {
    box.start[axis] = number % counts_[axis] * extent_[axis];
    box.extent[axis] = std::min(extent_[axis], whole_[axis] - box.start[axis]);
  }
  return box;
}

std::vector<Tap> TapsOf(const Phase& phase, const Windows& windows, const Point& read) {
  std::vector<Tap> taps;
  for (const Tap& z : phase[1].taps) {
    for (const Tap& y : phase[2].taps) {
      for (const Tap& x : phase[3].taps) {
        taps.push_back({(z.index * windows[2].taps + y.index) * windows[3].taps + x.index,
                        (z.offset * read[2] + y.offset) * read[3] + x.offset});
      }
    }
  }
  return taps;
}

}  // namespace jaxops
