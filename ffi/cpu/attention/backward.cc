// A task takes a block of keys through all the queries that share them, and so finishes their gradients.
// Tasks take turns to add to the gradients of the queries and of a shared bias.
#include <algorithm>

#include "cpu/attention/head.h"
#include "cpu/attention/turns.h"
#include "cpu/runs.h"

namespace jaxops {
namespace {

// The queries of one step. It is a multiple of every tile's height.
constexpr Index kStepRows = 96;
// Blocks of keys get narrower until there are this many tasks. That fixes the order of sums, so it can't
// follow the thread count.
constexpr Index kFewestTasks = 8, kFewestKeys = 64;

// What the tasks share.
struct Backward {
  const Kernels& kernels;
  const Attention& job;
  const AttentionGradients& arrays;
  Index block_cols, blocks;
  DType dout_dtype;
  mutable std::vector<RowTerms> rows;
  mutable Turns turns;
};

class BackwardTask {
 public:
  BackwardTask(Arena& arena, const Backward& shared, Index key_head, Index block)
      : shared_(shared),
        job_(shared.job),
        arrays_(shared.arrays),
        key_head_(key_head),
        block_(block),
        col_(block * shared.block_cols),
        cols_(std::min(shared.block_cols, job_.keys - col_)),
        panels_(shared.kernels, job_.compute),
        queries_(panels_.NewLeft(arena, kMaxTileRows, job_.size)),
        douts_(panels_.NewLeft(arena, kMaxTileRows, job_.value_size)),
        spare_(panels_.NewLeft(arena, kMaxTileRows, kBlockCols)),
        transposed_(panels_.NewLeft(arena, std::max(job_.size, job_.value_size), kStepRows)),
        keys_across_(panels_.NewRight(arena, job_.size, cols_)),
        values_across_(panels_.NewRight(arena, job_.value_size, cols_)),
        keys_down_(panels_.NewRight(arena, cols_, job_.size)),
        weights_(panels_.NewRight(arena, kStepRows, cols_)),
        slopes_(panels_.NewRight(arena, kStepRows, cols_)),
        products_(Panels::NewSums(arena, kMaxTileRows, kBlockCols)),
        gradients_(Panels::NewSums(arena, kMaxTileRows, kBlockCols)),
        dkeys_(Panels::NewSums(arena, job_.size, cols_)),
        dvalues_(Panels::NewSums(arena, job_.value_size, cols_)),
        finished_(Panels::NewSums(arena, kMaxWidth, std::max(job_.size, job_.value_size))) {}

  void Run() {
    const Index group = job_.heads / job_.key_heads, task = key_head_ * shared_.blocks + block_;
    const bool shares_dbias =
        arrays_.dbias && arrays_.dbias_layout.batch * arrays_.dbias_layout.heads < job_.batch * job_.heads;
    std::fill_n(dkeys_.data, job_.size * dkeys_.stride, 0.0f);
    std::fill_n(dvalues_.data, job_.value_size * dvalues_.stride, 0.0f);
    for (Index step = 0; step * kStepRows < job_.queries; ++step) {
      if (arrays_.dquery.data && block_ > 0) shared_.turns.Await(task - 1, step);
      if (shares_dbias && key_head_ > 0) shared_.turns.Await(task - shared_.blocks, step);
      for (Index index = key_head_ * group; index < (key_head_ + 1) * group; ++index) {
        Step(index, step * kStepRows, std::min(kStepRows, job_.queries - step * kStepRows));
      }
      shared_.turns.Finish(task, step);
    }
    Write(dkeys_, job_.size, arrays_.dkey);
    Write(dvalues_, job_.value_size, arrays_.dvalue);
  }

 private:
  QueryHead HeadAt(Index index) const {
    return {shared_.kernels, job_, index / job_.heads, index % job_.heads};
  }

  Sums QuerySums(const QueryHead& head, Index row) const {
    return Sums{arrays_.query_sums, RoundUp(job_.size, kMaxWidth)}.From(head.statistic(row));
  }

  void Step(Index index, Index first, Index rows) {
    const QueryHead head = HeadAt(index);
    if (arrays_.dquery.data && block_ == 0) {
      std::fill_n(QuerySums(head, first).data, rows * QuerySums(head, first).stride, 0.0f);
    }
    AddGradients(index, head, first, std::min(rows, head.live_queries() - first));
    if (!arrays_.dquery.data || block_ + 1 < shared_.blocks) return;
    const Source keys = head.Keys(job_.key, job_.size);
    const RowTerms* terms = &shared_.rows[head.statistic(first)];
    for (Index row = 0; row < rows; ++row) {
      if (row + kRowsAhead < rows)
        PrefetchRow(keys.values, terms[row + kRowsAhead].pivot, keys.stride, job_.size);
      shared_.kernels.attention->undo_leak(terms[row], keys, job_.size, QuerySums(head, first + row).data);
    }
    Sink sink;
    sink.result = From(arrays_.dquery, head.QueryStart(job_.size));
    sink.stride = job_.heads * job_.size;
    const Sums sums = QuerySums(head, first);
    shared_.kernels.write_back(sums.data, sums.stride, {first, 0, rows, job_.size}, sink);
  }

  void AddGradients(Index index, const QueryHead& head, Index first, Index rows) {
    const Index height = shared_.kernels.tile_rows;
    Span spans[kStepRows], all{cols_, 0};
    for (Index row = 0; row < rows; row += height) {
      const Block strip{first + row, col_, std::min(height, rows - row), cols_};
      const bool is_faint = head.AreFaint(arrays_.largest + head.statistic(strip.row), strip.rows);
      spans[row] = is_faint ? Span{0, cols_} : head.Seen(strip);
      all = {std::min(all.begin, spans[row].begin), std::max(all.end, spans[row].end)};
    }
    if (IsEmpty(all)) return;
    if (!is_packed_) PackKeys(head);

    const Index width = all.end - all.begin;
    for (Index row = 0; row < rows; row += height) {
      const Index count = std::min(height, rows - row);
      const Span span = IsEmpty(spans[row]) ? Span{all.begin, all.begin} : spans[row];
      if (!IsEmpty(span)) Differentiate(index, head, first + row, count, span);
      if (arrays_.dvalue.data) Keep(products_, count, span, all, panels_.From(weights_, row, 0));
      if (arrays_.dkey.data) Keep(gradients_, count, span, all, panels_.From(slopes_, row, 0));
    }
    // These two are summed transposed, so that the small factor is the one to transpose.
    const auto add = [&](Input array, Index size, DType round_to, RightPanel right, Sums sums) {
      panels_.Pack(head.Queries(array, size, round_to), {first, 0, rows, size}, true, transposed_);
      panels_.Multiply(transposed_, right, size, width, rows, sums.From(0, all.begin), true);
    };
    if (arrays_.dkey.data) add(job_.query, job_.size, job_.compute, slopes_, dkeys_);
    if (arrays_.dvalue.data) add(arrays_.dout, job_.value_size, shared_.dout_dtype, weights_, dvalues_);
  }

  void PackKeys(const QueryHead& head) {
    const Source keys = head.Keys(job_.key, job_.size);
    panels_.Pack(keys, {col_, 0, cols_, job_.size}, false, keys_across_);
    panels_.Pack(keys, {col_, 0, cols_, job_.size}, true, keys_down_);
    panels_.Pack(head.Keys(job_.value, job_.value_size), {col_, 0, cols_, job_.value_size}, false,
                 values_across_);
    is_packed_ = true;
  }

  // Leaves a strip's weights in `products_`, and its products' gradient in `gradients_`. Adds to dquery.
  void Differentiate(Index index, const QueryHead& head, Index row, Index rows, Span span) const {
    const Index width = span.end - span.begin, at = head.statistic(row), col = col_ + span.begin;
    const Sums products = products_.From(0, span.begin), gradients = gradients_.From(0, span.begin);
    panels_.Pack(head.Queries(job_.query, job_.size, job_.compute), {row, 0, rows, job_.size}, false,
                 queries_);
    panels_.Pack(head.Queries(arrays_.dout, job_.value_size, shared_.dout_dtype),
                 {row, 0, rows, job_.value_size}, false, douts_);
    panels_.Multiply(queries_, panels_.From(keys_across_, 0, span.begin), rows, width, job_.size, products,
                     false);
    panels_.Multiply(douts_, panels_.From(values_across_, 0, span.begin), rows, width, job_.value_size,
                     gradients, false);
    const Broadcast& layout = arrays_.dbias_layout;
    shared_.kernels.attention->differentiate(
        head.StripAt({row, col, rows, width}), &shared_.rows[at], arrays_.dquery.data != nullptr,
        products.data, gradients.data,
        arrays_.dbias ? arrays_.dbias + layout.At(index / job_.heads, index % job_.heads, row, col) : nullptr,
        layout.row_step());
    if (!arrays_.dquery.data) return;
    panels_.Multiply(panels_.AsLeft(gradients, rows, width, spare_), panels_.From(keys_down_, span.begin, 0),
                     rows, job_.size, width, QuerySums(head, row), true);
  }

  // Packs the columns `all` of a strip, with zeros outside its own `span`.
  void Keep(Sums strip, Index rows, Span span, Span all, RightPanel to) const {
    for (Index row = 0; row < rows && span.end - span.begin < all.end - all.begin; ++row) {
      std::fill(strip.From(row, all.begin).data, strip.From(row, span.begin).data, 0.0f);
      std::fill(strip.From(row, span.end).data, strip.From(row, all.end).data, 0.0f);
    }
    panels_.Pack(strip.AsSource(), {0, all.begin, rows, RoundUp(all.end - all.begin, kMaxWidth)}, true, to);
  }

  void Write(Sums transposed, Index size, Output to) const {
    if (!to.data) return;
    const Kernels& kernels = shared_.kernels;
    Sink sink;
    sink.result = From(to, HeadAt(key_head_ * (job_.heads / job_.key_heads)).KeyStart(size));
    sink.stride = job_.key_heads * size;
    for (Index col = 0; col < cols_; col += kMaxWidth) {
      kernels.pack.transposed(transposed.AsSource(), {0, col, size, kMaxWidth},
                              {finished_.data, finished_.stride, kernels.tile_cols}, nullptr);
      kernels.write_back(finished_.data, finished_.stride,
                         {col_ + col, 0, std::min(kMaxWidth, cols_ - col), size}, sink);
    }
  }

  const Backward& shared_;
  const Attention& job_;
  const AttentionGradients& arrays_;
  const Index key_head_, block_, col_, cols_;  // Key heads are counted across the batch.
  const Panels panels_;
  const LeftPanel queries_, douts_, spare_, transposed_;
  const RightPanel keys_across_, values_across_, keys_down_, weights_, slopes_;
  const Sums products_, gradients_, dkeys_, dvalues_, finished_;
  bool is_packed_ = false;
};

}  // namespace

void RunAttentionBackward(const Context& context, const Attention& job, const AttentionGradients& gradients) {
  const Index key_heads = job.batch * job.key_heads, threads = AttentionThreads(context, job);
  Index cols = kBlockCols;
  while (cols > kFewestKeys && key_heads * CeilDiv(job.keys, cols) < kFewestTasks) cols /= 2;
  const Index blocks = CeilDiv(job.keys, cols);
  Backward shared{context.kernels,
                  job,
                  gradients,
                  cols,
                  blocks,
                  FactorDType(context.kernels, job),
                  MeasureRows(context, job, gradients),
                  Turns(key_heads * blocks)};
  if (const Broadcast& bias = gradients.dbias_layout; gradients.dbias) {
    ForEachRun(context, 1, bias.batch * bias.heads * bias.queries * bias.keys,
               [&](Index, Index col, Index count) { std::fill_n(gradients.dbias + col, count, 0.0f); });
  }

  // A wave of heads goes through its blocks together: enough that a task seldom waits, and few enough that
  // their queries stay in cache.
  const Index wave = 2 * threads;
  ParallelFor(context, threads, key_heads * blocks, [&](Index task) {
    const Index first = task / (wave * blocks) * wave, count = std::min(wave, key_heads - first);
    const Index key_head = first + (task - first * blocks) % count, block = (task - first * blocks) / count;
    try {
      RunInScratch<BackwardTask>(shared, key_head, block);
    } catch (...) {
      shared.turns.Abandon(key_head * blocks + block);
      throw;
    }
  });
}

}  // namespace jaxops
