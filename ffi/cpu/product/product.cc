#include "cpu/product/product.h"

#include <algorithm>
#include <memory>

#include "cpu/product/tiling.h"
#include "cpu/slices.h"

namespace jaxops {
namespace {

struct alignas(64) Scratch {
  float right[kBlockDepth * kBlockCols];
  float strip[kMaxTileRows * kBlockCols];
  float block_sums[kMaxColsPerTask];
  float left[kMaxRowsPerTask * kLeftStride];
  float running[kMaxSumsPerTask];
};
static_assert(sizeof(Scratch) <= kScratchBytes);
static_assert(kMaxRowsPerTask <= kMaxColsPerTask);

// One product, with what its tasks share.
class Job {
 public:
  Job(const Product& product, const Kernels& kernels, Index threads)
      : product_(product),
        kernels_(kernels),
        multiply_(product.in_pairs ? kernels.pairs->multiply : kernels.multiply),
        tiling_(PlanTiling(product, kernels, threads)) {
    if (tiling_.slices > 1) partials_.reset(new float[tiling_.slices * product.rows * product.cols]);
    if (product.left.sums.result.data) summed_ = product.rows;
    if (product.right.sums.result.data) summed_ = product.cols;
    operand_sums_.resize(tiling_.slices * summed_);
  }

  Index tasks() const { return tiling_.tasks(); }
  double task_cost() const { return TileCost(product_, tiling_.rows, tiling_.cols, tiling_.slice_depth); }

  void RunTask(Index task) {
    const Index slice = task / (tiling_.row_tiles * tiling_.col_tiles);
    const Index row = task / tiling_.col_tiles % tiling_.row_tiles * tiling_.rows;
    const Index col = task % tiling_.col_tiles * tiling_.cols;
    const Block tile{row, col, std::min(tiling_.rows, product_.rows - row),
                     std::min(tiling_.cols, product_.cols - col)};
    const Index begin = slice * tiling_.slice_depth;
    const Index end = std::min(begin + tiling_.slice_depth, product_.depth);
    const Sink sink = partials_ ? PartialSink(slice) : product_.sink;
    // Only the first tile that reads a part of an operand sums it.
    double* sums = operand_sums_.data() + slice * summed_;
    double* left_sums = product_.left.sums.result.data && col == 0 ? sums + row : nullptr;
    double* right_sums = product_.right.sums.result.data && row == 0 ? sums + col : nullptr;
    Scratch& scratch = *static_cast<Scratch*>(ThreadScratch());

    // Unless it has to be transposed, each strip of the left operand is packed just before its first use,
    // so that it is read from L1. It is kept only if a later block of columns needs it.
    const bool by_strips = !product_.left.depth_major;
    const Index left_stride = by_strips && tile.cols <= kBlockCols ? 0 : kLeftStride;

    // An empty contraction takes one pass too, and writes zeros through the sink.
    Index at = begin;
    do {
      const Index depth = std::min(tiling_.block_depth, end - at);
      const bool first = at == begin, last = at + depth == end;
      if (!by_strips) PackLeft(scratch, {tile.row, at, tile.rows, depth}, scratch.left, left_sums);
      for (Index offset = 0; offset < tile.cols; offset += kBlockCols) {
        const Index cols = std::min(kBlockCols, tile.cols - offset);
        const Index width = RoundUp(cols, kernels_.tile_cols);
        PackRight(scratch, {at, tile.col + offset, depth, cols}, right_sums ? right_sums + offset : nullptr);
        for (Index r = 0; r < tile.rows; r += kernels_.tile_rows) {
          const Index rows = std::min(kernels_.tile_rows, tile.rows - r);
          float* left = scratch.left + r * left_stride;
          if (by_strips && offset == 0) PackLeft(scratch, {tile.row + r, at, rows, depth}, left, nullptr);
          float* running = first && last ? nullptr : scratch.running + offset * tile.rows + r * width;
          multiply_(left, scratch.right, rows, width, PackedDepth(depth), first ? nullptr : running,
                    last ? scratch.strip : running);
          if (last)
            kernels_.write_back(scratch.strip, width, {tile.row + r, tile.col + offset, rows, cols}, sink);
        }
      }
      at += depth;
    } while (at < end);
  }

  // After all tasks: adds up the slices, in order.
  void Finish(const Context& context) const {
    if (partials_) {
      const Index size = product_.rows * product_.cols;
      const Index threads = UsefulThreads(context, 8.0 * static_cast<double>(size * tiling_.slices));
      ParallelFor(context, threads, threads, [&](Index part) {
        for (Index row = product_.rows * part / threads; row < product_.rows * (part + 1) / threads; ++row) {
          WriteSumOfSlices(kernels_, partials_.get() + row * product_.cols, tiling_.slices, size, row,
                           product_.cols, product_.sink);
        }
      });
    }
    if (summed_) {
      const Sink& sink = product_.left.sums.result.data ? product_.left.sums : product_.right.sums;
      ParallelFor(context, 1, 1, [&](Index) {
        WriteSumOfSlices(kernels_, operand_sums_.data(), tiling_.slices, summed_, 0, summed_, sink);
      });
    }
  }

 private:
  Sink PartialSink(Index slice) const {
    Sink sink;
    sink.result.data = partials_.get() + slice * product_.rows * product_.cols;
    sink.stride = product_.cols;
    return sink;
  }

  Index PackedDepth(Index depth) const { return product_.in_pairs ? CeilDiv(depth, 2) : depth; }

  void PackLeft(Scratch& scratch, Block block, float* left, double* sums) const {
    const Packed to{left, kLeftStride, kernels_.tile_cols};
    Pack(scratch, product_.left, product_.left.depth_major, block, to, sums);
  }

  void PackRight(Scratch& scratch, Block block, double* sums) const {
    // Groups are spaced for the depth rounded up, which transposing writes.
    const Packed to{scratch.right, kernels_.tile_cols,
                    RoundUp(PackedDepth(block.rows), 4) * kernels_.tile_cols};
    Pack(scratch, product_.right, !product_.right.depth_major, block, to, sums);
  }

  void Pack(Scratch& scratch, const Operand& operand, bool transposed, Block block, Packed to,
            double* sums) const {
    if (transposed) block = {block.col, block.row, block.cols, block.rows};
    if (sums) std::fill_n(scratch.block_sums, RoundUp(block.cols, kMaxWidth), 0.0f);
    const Packers& pack = !product_.in_pairs    ? kernels_.pack
                          : operand.depth_major ? kernels_.pairs->of_rows
                                                : kernels_.pairs->of_columns;
    (transposed ? pack.transposed : pack.plain)(operand.source, block, to,
                                                sums ? scratch.block_sums : nullptr);
    for (Index i = 0; sums && i < block.cols; ++i) sums[i] += scratch.block_sums[i];
  }

  const Product& product_;
  const Kernels& kernels_;
  const MultiplyFunction multiply_;
  const Tiling tiling_;
  std::unique_ptr<float[]> partials_;
  Index summed_ = 0;
  std::vector<double> operand_sums_;
};

}  // namespace

void Multiply(const Context& context, const std::vector<Product>& products) {
  double work = 0;
  for (const Product& product : products)
    work += TileCost(product, product.rows, product.cols, product.depth);
  const Index threads = UsefulThreads(context, work);

  std::vector<std::unique_ptr<Job>> jobs;
  Index tasks = 0;
  for (const Product& product : products) {
    const bool has_sums = product.left.sums.result.data || product.right.sums.result.data;
    if ((product.rows == 0 || product.cols == 0) && !has_sums) continue;
    jobs.push_back(std::make_unique<Job>(product, context.kernels, threads));
    tasks += jobs.back()->tasks();
  }
  // Short tasks go last, where they fill the gaps.
  std::sort(jobs.begin(), jobs.end(),
            [](const auto& a, const auto& b) { return a->task_cost() > b->task_cost(); });

  ParallelFor(context, threads, tasks, [&](Index task) {
    auto job = jobs.begin();
    for (; task >= (*job)->tasks(); ++job) task -= (*job)->tasks();
    (*job)->RunTask(task);
  });
  for (const auto& job : jobs) job->Finish(context);
}

}  // namespace jaxops
