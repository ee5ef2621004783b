// A task takes a block of one head's queries through all the keys, with a running softmax.
#include <algorithm>
#include <cfloat>
#include <cmath>

#include "cpu/attention/head.h"

namespace jaxops {
namespace {

// Each task packs all the keys and values, which a tall block repays. No bit depends on its height.
constexpr Index kMostRows = 384, kFewestRows = 48, kTasksPerThread = 6;

class ForwardTask {
 public:
  ForwardTask(Arena& arena, const Kernels& kernels, const Attention& job, const AttentionResults& results,
              const QueryHead& head, Index first, Index rows)
      : kernels_(kernels),
        job_(job),
        results_(results),
        head_(head),
        first_(first),
        rows_(rows),
        live_rows_(std::clamp<Index>(head.live_queries() - first, 0, rows)),
        panels_(kernels, job.compute),
        queries_(panels_.NewLeft(arena, rows, job.size)),
        weights_(panels_.NewLeft(arena, kMaxTileRows, kBlockCols)),
        keys_(panels_.NewRight(arena, job.size, kBlockCols)),
        values_(panels_.NewRight(arena, kBlockCols, job.value_size)),
        products_(Panels::NewSums(arena, kMaxTileRows, kBlockCols)),
        sums_(Panels::NewSums(arena, rows, job.value_size)),
        totals_(Panels::NewSums(arena, rows, kMaxWidth)),
        largest_(arena.Take(rows)),
        all_values_(head.Keys(job.value, job.value_size)) {}

  void Run() {
    panels_.Pack(head_.Queries(job_.query, job_.size, job_.compute), {first_, 0, live_rows_, job_.size},
                 false, queries_);
    Restart(0, rows_);
    std::vector<Index> strips, faint;
    for (Index row = 0; row < live_rows_; row += kernels_.tile_rows) strips.push_back(row);
    if (head_.MaySkip()) Attend(strips, true);
    for (const Index row : strips) {
      if (!head_.AreFaint(largest_ + row, Height(row))) continue;
      faint.push_back(row);
      Restart(row, Height(row));
    }
    if (!faint.empty()) Attend(faint, false);
    Write();
  }

 private:
  Index Height(Index row) const { return std::min(kernels_.tile_rows, live_rows_ - row); }

  RunningRows RowsFrom(Index row) {
    return {largest_ + row,       pivots_ + row, totals_.From(row).data,
            sums_.From(row).data, sums_.stride,  job_.value_size};
  }

  void Restart(Index row, Index rows) {
    std::fill_n(pivots_ + row, rows, Pivot{});
    std::fill_n(sums_.From(row).data, rows * sums_.stride, 0.0f);
    std::fill_n(totals_.From(row).data, rows * totals_.stride, 0.0f);
    std::fill_n(largest_ + row, rows, -FLT_MAX);  // It is finite, so that scores of -inf have no weight.
  }

  void Attend(const std::vector<Index>& strips, bool skips) {
    for (Index col = 0; col < job_.keys; col += kBlockCols) {
      const Index cols = std::min(kBlockCols, job_.keys - col);
      if (skips && IsEmpty(head_.InBand({first_, col, live_rows_, cols}))) continue;
      bool is_packed = false;
      for (const Index row : strips) {
        const Span span = skips ? head_.Seen({first_ + row, col, Height(row), cols}) : Span{0, cols};
        if (IsEmpty(span)) continue;
        if (!is_packed) {
          panels_.Pack(head_.Keys(job_.key, job_.size), {col, 0, cols, job_.size}, false, keys_);
          panels_.Pack(all_values_, {col, 0, cols, job_.value_size}, true, values_);
          is_packed = true;
        }
        AttendStrip(row, col, span);
      }
    }
  }

  void AttendStrip(Index row, Index col, Span span) {
    const Index rows = Height(row), width = span.end - span.begin;
    panels_.Multiply(queries_.From(row), panels_.From(keys_, 0, span.begin), rows, width, job_.size,
                     products_, false);
    kernels_.attention->accumulate(head_.StripAt({first_ + row, col + span.begin, rows, width}),
                                   products_.data, RowsFrom(row), all_values_);
    panels_.Multiply(panels_.AsLeft(products_, rows, width, weights_), panels_.From(values_, span.begin, 0),
                     rows, job_.value_size, width, sums_.From(row), true);
  }

  void Write() {
    for (Index row = 0; row < rows_; ++row) {
      const Index at = head_.statistic(first_ + row);
      Remainder to{results_.out.dtype, {}, nullptr};
      if (results_.remainder.data) {
        const Index start = head_.QueryStart(job_.value_size) + (first_ + row) * job_.heads * job_.value_size;
        to.remainder = From(results_.remainder, start), to.unit = results_.unit + at;
        PrefetchRow({to.remainder.data, to.remainder.dtype}, kRowsAhead, job_.heads * job_.value_size,
                    job_.value_size);
      }
      PrefetchRow(all_values_.values, pivots_[row + kRowsAhead].key, all_values_.stride, job_.value_size);
      const bool is_live = row < live_rows_;
      const float sum = kernels_.attention->finish(RowsFrom(row), all_values_, job_.keep || !is_live, to);
      const float largest = is_live ? largest_[row] : job_.fill;
      const float log_sum = std::log(is_live ? sum : static_cast<float>(job_.keys));
      if (results_.lse) results_.lse[at] = largest + log_sum;
      if (results_.largest) results_.largest[at] = largest;
      if (results_.log_sum) results_.log_sum[at] = job_.keep && sum == 0 && is_live ? 0 : log_sum;
      if (results_.pivot) results_.pivot[at] = static_cast<std::uint32_t>(pivots_[row].key);
    }
    if (!results_.out.data) return;
    Sink sink;
    sink.result = From(results_.out, head_.QueryStart(job_.value_size));
    sink.stride = job_.heads * job_.value_size;
    kernels_.write_back(sums_.data, sums_.stride, {first_, 0, rows_, job_.value_size}, sink);
  }

  const Kernels& kernels_;
  const Attention& job_;
  const AttentionResults& results_;
  const QueryHead& head_;
  const Index first_, rows_, live_rows_;
  const Panels panels_;
  const LeftPanel queries_, weights_;
  const RightPanel keys_, values_;
  const Sums products_, sums_, totals_;
  float* const largest_;
  const Source all_values_;
  Pivot pivots_[kMostRows + kMaxTileRows];
};

}  // namespace

void RunAttention(const Context& context, const Attention& job, const AttentionResults& results) {
  const Index heads = job.batch * job.heads, threads = AttentionThreads(context, job);
  if (heads == 0 || job.queries == 0) return;
  const Index wanted = threads == 1 ? 1 : CeilDiv(kTasksPerThread * threads, heads);
  const Index parts = std::max(CeilDiv(job.queries, kMostRows), std::min(wanted, job.queries / kFewestRows));
  const Index rows = RoundUp(CeilDiv(job.queries, parts), context.kernels.tile_rows);
  const Index blocks = CeilDiv(job.queries, rows);
  // Later queries see more under a causal mask, and the short tasks should come last.
  ParallelFor(context, threads, heads * blocks, [&](Index task) {
    const Index index = task / blocks, first = (blocks - 1 - task % blocks) * rows;
    const QueryHead head(context.kernels, job, index / job.heads, index % job.heads);
    RunInScratch<ForwardTask>(context.kernels, job, results, head, first,
                              std::min(rows, job.queries - first));
  });
}

}  // namespace jaxops
