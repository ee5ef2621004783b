#include <algorithm>
#include <cstdint>
#include <limits>

#include "cpu/conv/conv.h"

namespace jaxops {
namespace {

constexpr Index kChannelsAtOnce = 64;
constexpr double kCostPerTap = 8;

// The pixels that an output's taps read, in order. One in the padding is -1.
void ListPixels(const Windows& windows, const Point& output, std::vector<Index>& pixels) {
  pixels.clear();
  ForEachRow({windows[1].taps, windows[2].taps, windows[3].taps, 1}, [&](const Point& tap) {
    Index pixel = 0;
    for (int axis = 1; axis < kImageAxes && pixel >= 0; ++axis) {
      const Window& window = windows[axis];
      const Index place = output[axis - 1] * window.stride + tap[axis - 1] * window.dilation - window.padding;
      pixel = place < 0 || place >= window.inputs ? -1 : pixel * window.inputs + place;
    }
    pixels.push_back(pixel);
  });
}

void Scatter(const std::vector<Index>& pixels, Index stride, Index count, const float* x, const float* dout,
             float* dx) {
  float best[kChannelsAtOnce], padding[kChannelsAtOnce];
  std::int32_t winners[kChannelsAtOnce];
  std::fill_n(best, count, -std::numeric_limits<float>::infinity());
  std::copy_n(best, count, padding);
  std::fill_n(winners, count, 0);
  for (std::int32_t tap = 0; tap < static_cast<std::int32_t>(pixels.size()); ++tap) {
    const float* const values = pixels[tap] < 0 ? padding : x + pixels[tap] * stride;
    for (Index i = 0; i < count; ++i) {
      const bool stays = best[i] >= values[i];
      winners[i] += (tap - winners[i]) & -static_cast<std::int32_t>(!stays);
      best[i] = stays ? best[i] : values[i];
    }
  }
  for (Index i = 0; i < count; ++i) {
    if (const Index pixel = pixels[winners[i]]; pixel >= 0) dx[pixel * stride + i] += dout[i];
  }
}

}  // namespace

void MaxPoolGradient(const Context& context, const Windows& windows, Index channels, const float* x,
                     const float* dout, float* dx) {
  const Point extent{windows[1].outputs, windows[2].outputs, windows[3].outputs, 1};
  const Index inputs = windows[1].inputs * windows[2].inputs * windows[3].inputs, outputs = Volume(extent),
              batch = windows[0].inputs, parts = CeilDiv(channels, kChannelsAtOnce);
  const Index threads = UsefulThreads(context, kCostPerTap * static_cast<double>(batch * inputs * channels));
  ParallelFor(context, threads, batch * parts, [&](Index task) {
    const Index image = task / parts, first = task % parts * kChannelsAtOnce,
                count = std::min(kChannelsAtOnce, channels - first),
                start = image * inputs * channels + first;
    for (Index pixel = 0; pixel < inputs; ++pixel) std::fill_n(dx + start + pixel * channels, count, 0.0f);
    std::vector<Index> pixels;
    Index output = image * outputs;
    ForEachRow(extent, [&](const Point& place) {
      ListPixels(windows, place, pixels);
      Scatter(pixels, channels, count, x + start, dout + output++ * channels + first, dx + start);
    });
  });
}

}  // namespace jaxops
