// Copies a box of an image into a microkernel's words, with zeros where it lies outside. Nothing is repeated.
#pragma once

#include <cstdlib>
#include <memory>

#include "cpu/conv/geometry.h"
#include "cpu/parallel.h"
#include "cpu/product/microkernel.h"

namespace jaxops {

// The columns that a task packs, and multiplies, at a time.
inline constexpr Index kConvCols = 64;

// Some of an image's pixels and channels. Its source's stride is the number of all its channels.
struct Region {
  Source source;
  std::array<Places, kImageAxes> places;
  Point extent;
  Index channel, channels;
};

Region InputsOf(const Phase& phase, const Box& box, const Source& image, Index channel, Index channels);
Region OutputsOf(const Phase& phase, const Box& box, const Source& image, Index channel, Index channels);

// The number of the pixel at which a row of the region would start its image's row, or -1 if that is outside.
Index RowStart(const Region& region, const Point& row);

// From one pixel to the next, given its words. The padding keeps neighbours in different L1 sets.
inline Index PixelStride(Index words) { return words + (words % 128 == 0 ? 16 : 0); }
inline Index StagedWords(Index pixels, Index stride) { return RoundUp(pixels * stride + 2 * kConvCols, 16); }

// Starts fetching some channels of pixels that lie `step` apart. The hardware does it only if they touch.
inline void FetchPixels(Input first, Index pixels, Index step, Index channels) {
  const Index size = Bytes(first.dtype, 1);
  for (Index pixel = 0; first.data && step > channels && pixel < pixels; ++pixel) {
    for (Index byte = 0; byte < channels * size; byte += 64)
      __builtin_prefetch(static_cast<const char*>(first.data) + pixel * step * size + byte);
  }
}

// Each word has neighbouring channels.
void StageByChannels(const Microkernel& micro, const Region& region, float* to, Index stride);

// Each word has one channel of neighbouring images, and the region's first axis counts such sets of the
// `batch`.
void StageByImages(const Microkernel& micro, const Region& region, Index batch, float* to, Index stride);

// The thread's scratch or, for the rare task that needs more, memory of its own.
class Workspace {
 public:
  explicit Workspace(Index words);
  float* data() const { return data_; }

 private:
  std::unique_ptr<void, void (*)(void*)> own_{nullptr, std::free};
  float* data_;
};

}  // namespace jaxops
