#include "cpu/conv/stage.h"

#include <algorithm>

#include "cpu/product/maker.h"

namespace jaxops {
namespace {

// pack(the first pixel, how many, where to) gets each row's part within the image. It may write too far.
template <typename Pack>
void Stage(const Region& region, float* to, Index stride, Pack pack) {
  const Places& along = region.places.back();
  const Index length = region.extent.back();
  const Index begin = std::min(CeilDiv(std::max<Index>(-along.first, 0), along.step), length);
  const Index end =
      std::clamp(CeilDiv(std::max<Index>(along.size - along.first, 0), along.step), begin, length);
  ForEachRow(region.extent, [&](const Point& row) {
    const Index start = RowStart(region, row), filled = start < 0 ? begin : end;
    std::fill_n(to, begin * stride, 0.0f);
    if (filled > begin) pack(start + along.first + begin * along.step, filled - begin, to + begin * stride);
    std::fill(to + filled * stride, to + length * stride, 0.0f);
    to += length * stride;
  });
}

Source WithStride(Source source, Index stride) {
  source.stride = stride;
  return source;
}

}  // namespace

Region InputsOf(const Phase& phase, const Box& box, const Source& image, Index channel, Index channels) {
  Region region{image, {}, ReadBy(phase, box.extent), channel, channels};
  for (int axis = 0; axis < kImageAxes; ++axis) {
    Places& places = region.places[axis] = phase[axis].inputs;
    places.first += box.start[axis] * phase[axis].stride * places.step;
  }
  return region;
}

Region OutputsOf(const Phase& phase, const Box& box, const Source& image, Index channel, Index channels) {
  Region region{image, {}, box.extent, channel, channels};
  for (int axis = 0; axis < kImageAxes; ++axis) {
    Places& places = region.places[axis] = phase[axis].outputs;
    places.first += box.start[axis] * places.step;
  }
  return region;
}

Index RowStart(const Region& region, const Point& row) {
  Index at = 0;
  for (int axis = 0; axis + 1 < kImageAxes; ++axis) {
    const Places& places = region.places[axis];
    const Index place = places.first + row[axis] * places.step;
    if (place < 0 || place >= places.size) return -1;
    at = at * places.size + place;
  }
  return at * region.places.back().size;
}

void StageByChannels(const Microkernel& micro, const Region& region, float* to, Index stride) {
  const Index step = region.places.back().step * region.source.stride;
  const bool is_one_run = step == region.channels && stride * micro.per_word == step;
  Stage(region, to, stride, [&](Index pixel, Index count, float* row) {
    const Source from = From(region.source, pixel, region.channel);
    const Packed packed{row, stride, micro.tile_cols};
    if (is_one_run)
      return micro.of_columns.plain(WithStride(from, 128), {0, 0, 1, count * step}, packed, nullptr);
    micro.of_columns.plain(WithStride(from, step), {0, 0, count, region.channels}, packed, nullptr);
  });
}

void StageByImages(const Microkernel& micro, const Region& region, Index batch, float* to, Index stride) {
  if (micro.per_word == 1) return StageByChannels(micro, region, to, stride);
  const Index pixels = region.places[1].size * region.places[2].size * region.places[3].size;
  const Index step = region.places.back().step * region.source.stride;
  const bool is_one_run = step == region.channels && stride == step;
  Stage(region, to, stride, [&](Index pixel, Index count, float* row) {
    const Index image = pixel / pixels * micro.per_word, images = std::min(micro.per_word, batch - image);
    const Source from = WithStride(From(region.source, image * pixels + pixel % pixels, region.channel),
                                   pixels * region.source.stride);
    for (Index i = 0; i < images; ++i)
      FetchPixels(From(from.values, i * from.stride), count, step, region.channels);
    for (Index i = 0; i < (is_one_run ? 1 : count); ++i) {
      const Block block{0, i * step, images, is_one_run ? count * step : region.channels};
      micro.of_rows.plain(from, block, {row + i * stride, 0, micro.tile_cols}, nullptr);
    }
  });
}

Workspace::Workspace(Index words) {
  const std::size_t bytes = sizeof(float) * RoundUp(words, 16);
  if (bytes > kScratchBytes) own_.reset(std::aligned_alloc(64, bytes));
  data_ = static_cast<float*>(bytes > kScratchBytes ? own_.get() : ThreadScratch());
  if (!data_) throw std::bad_alloc();
}

}  // namespace jaxops
