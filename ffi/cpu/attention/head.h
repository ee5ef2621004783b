// What the forward and the backward share: one head's view of the arrays, and a task's memory.
#pragma once

#include <cstdint>
#include <memory>

#include "cpu/attention/attention.h"
#include "cpu/product/panels.h"

namespace jaxops {

// One head of queries, of one example. Blocks are of its queries x keys.
class QueryHead {
 public:
  QueryHead(const Kernels& kernels, const Attention& job, Index example, Index head);

  Index live_queries() const { return live_queries_; }  // The others are padding.
  Index statistic(Index query) const { return (example_ * job_.heads + head_) * job_.queries + query; }
  // Where its part of a [batch, queries, heads, size] or a [batch, keys, key_heads, size] array starts.
  Index QueryStart(Index size) const { return (example_ * job_.queries * job_.heads + head_) * size; }
  Index KeyStart(Index size) const;

  Source Queries(Input array, Index size, DType round_to) const;
  Source Keys(Input array, Index size) const;
  ScoreStrip StripAt(Block block) const;

  // The block's keys that the band and the length leave, counted from its first, as in `seen_span`.
  Span InBand(Block block) const;
  // The same for every mask, and at most kMaxTileRows queries.
  Span Seen(Block strip) const;
  // Whether a key that is masked might have weight in any row, given their largest scores or more.
  bool AreFaint(const float* shifts, Index rows) const;
  // Whether the fill alone says that a masked key has no weight, outside faint rows.
  bool MaySkip() const { return job_.masking == Masking::kReplaces || job_.fill <= kHidingBias; }

 private:
  Flags FlagsAt(const std::uint8_t* flags, const Broadcast& layout, Block block) const;

  const Kernels& kernels_;
  const Attention& job_;
  const Index example_, head_, first_query_, live_queries_, live_keys_;
};

inline bool IsEmpty(Span span) { return span.begin >= span.end; }

// Only pairs must round dout, the weights and their gradients.
inline DType FactorDType(const Kernels& kernels, const Attention& job) {
  return SelectMicrokernel(kernels, job.compute).operands;
}

// Rows of one head lie far apart, and the hardware doesn't fetch them ahead. `row` may be out of bounds.
inline constexpr Index kRowsAhead = 4;
inline void PrefetchRow(Input array, Index row, Index stride, Index width) {
  const std::uintptr_t start =
      reinterpret_cast<std::uintptr_t>(array.data) + Bytes(array.dtype, row * stride);
  for (std::uintptr_t line = start & ~std::uintptr_t{63}; line < start + Bytes(array.dtype, width);
       line += 64) {
    __builtin_prefetch(reinterpret_cast<const void*>(line));
  }
}

// [batch, heads, queries]
std::vector<RowTerms> MeasureRows(const Context& context, const Attention& job,
                                  const AttentionGradients& arrays);

inline Index AttentionThreads(const Context& context, const Attention& job) {
  return UsefulThreads(context, static_cast<double>(job.batch * job.heads * job.queries) *
                                    static_cast<double>(job.keys * (job.size + job.value_size + 32)));
}

// Runs a Task that takes its buffers from an arena. Only a head size in the hundreds needs an allocation.
template <typename Task, typename... Arguments>
void RunInScratch(const Arguments&... arguments) {
  struct alignas(64) Line {
    char bytes[64];
  };
  Arena counter;
  Task(counter, arguments...);
  const std::unique_ptr<Line[]> large(counter.bytes() > kScratchBytes ? new Line[counter.bytes() / 64]
                                                                      : nullptr);
  Arena arena(large ? large.get() : ThreadScratch());
  Task(arena, arguments...).Run();
}

}  // namespace jaxops
