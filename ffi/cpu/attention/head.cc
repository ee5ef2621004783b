#include "cpu/attention/head.h"

#include <algorithm>

namespace jaxops {
namespace {

Index Length(const std::uint32_t* lengths, Index example, Index first, Index most) {
  return lengths ? std::clamp<Index>(static_cast<std::int32_t>(lengths[example]) - first, 0, most) : most;
}

}  // namespace

QueryHead::QueryHead(const Kernels& kernels, const Attention& job, Index example, Index head)
    : kernels_(kernels),
      job_(job),
      example_(example),
      head_(head),
      first_query_(job.first_query ? job.first_query[example] : 0),
      live_queries_(Length(job.query_lengths, example, first_query_, job.queries)),
      live_keys_(Length(job.key_lengths, example, 0, job.keys)) {}

Index QueryHead::KeyStart(Index size) const {
  return (example_ * job_.keys * job_.key_heads + head_ / (job_.heads / job_.key_heads)) * size;
}

Source QueryHead::Queries(Input array, Index size, DType round_to) const {
  return {From(array, QueryStart(size)), job_.heads * size, round_to, Activation::kIdentity, {}};
}

Source QueryHead::Keys(Input array, Index size) const {
  return {From(array, KeyStart(size)), job_.key_heads * size, job_.compute, Activation::kIdentity, {}};
}

Flags QueryHead::FlagsAt(const std::uint8_t* flags, const Broadcast& layout, Block block) const {
  if (!flags) return {};
  return {flags + layout.At(example_, head_, block.row, block.col), layout.row_step(), layout.keys > 1};
}

ScoreStrip QueryHead::StripAt(Block block) const {
  const Index diagonal = first_query_ + block.row - block.col;
  ScoreStrip strip{};
  strip.rows = block.rows, strip.cols = block.cols, strip.first_key = block.col;
  strip.factor_dtype = FactorDType(kernels_, job_);
  strip.scale = job_.scale, strip.cap = job_.cap, strip.fill = job_.fill, strip.masking = job_.masking;
  strip.first = diagonal + job_.lower, strip.end = diagonal + job_.upper + 1;
  strip.length = live_keys_ - block.col;
  if (job_.bias.data)
    strip.bias = From(job_.bias, job_.bias_layout.At(example_, head_, block.row, block.col));
  strip.bias_step = job_.bias_layout.row_step();
  strip.mask = FlagsAt(job_.mask, job_.mask_layout, block);
  strip.keep = FlagsAt(job_.keep, job_.keep_layout, block);
  if (job_.key_segments) {
    strip.query_segments = job_.query_segments + example_ * job_.queries + block.row;
    strip.key_segments = job_.key_segments + example_ * job_.keys + block.col;
  }
  strip.dropout.scale = job_.keep_scale;
  if (job_.dropout_key) {
    std::copy_n(job_.dropout_key + 2 * example_, 2, strip.dropout.key);
    strip.dropout.row = job_.dropout_rows[example_ * job_.heads + head_] + first_query_ + block.row;
    strip.dropout.first_column = block.col;
    strip.dropout.threshold = job_.dropout_threshold;
  }
  return strip;
}

Span QueryHead::InBand(Block block) const {
  const Index diagonal = first_query_ + block.row - block.col;
  const Index begin = std::max<Index>(diagonal + job_.lower, 0);
  const Index end = std::min({diagonal + block.rows + job_.upper, live_keys_ - block.col, block.cols});
  if (begin >= end) return {block.cols, 0};
  return {begin / kMaxWidth * kMaxWidth, std::min(RoundUp(end, kMaxWidth), block.cols)};
}

Span QueryHead::Seen(Block strip) const {
  const Span band = InBand(strip);
  if (IsEmpty(band) || !(job_.mask || job_.key_segments || job_.bias.data)) return band;
  const Span seen = kernels_.attention->seen_span(
      StripAt({strip.row, strip.col + band.begin, strip.rows, band.end - band.begin}));
  return IsEmpty(seen) ? Span{strip.cols, 0} : Span{band.begin + seen.begin, band.begin + seen.end};
}

bool QueryHead::AreFaint(const float* shifts, Index rows) const {
  const bool adds = job_.bias.data || job_.masking == Masking::kAdds;
  return !MaySkip() || std::any_of(shifts, shifts + rows, [&](float shift) {
    return shift - job_.fill < kExponentRange || (adds && shift < kFaintScore);
  });
}

}  // namespace jaxops
