#include "cpu/product/product.h"

#include <algorithm>
#include <cmath>
#include <memory>

#include "cpu/product/tile.h"
#include "cpu/product/tiling.h"
#include "cpu/slices.h"

namespace jaxops {
namespace {

// A tile is either as wide as can be, or keeps running sums.
static_assert(TileScratchBytes(kMaxRowsPerTask, kMaxColsPerTask, false) + kMaxSumsPerTask * sizeof(float) <=
              kScratchBytes);

constexpr double kCutsForEachShare = 3;

// One product, with what its tasks share.
class Job {
 public:
  Job(const Product& product, const Kernels& kernels, Index threads)
      : product_(product),
        kernels_(kernels),
        micro_(SelectMicrokernel(kernels, product.compute)),
        tiling_(PlanTiling(product, micro_, threads)) {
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
    // Only the first tile that reads a part of an operand sums it.
    double* sums = operand_sums_.data() + slice * summed_;
    const Operand &left = product_.left, &right = product_.right;
    Tile tile;
    tile.left = {left.source, left.depth_major, 0, left.sums.result.data && col == 0 ? sums + row : nullptr};
    tile.right = {right.source, right.depth_major, 0,
                  right.sums.result.data && row == 0 ? sums + col : nullptr};
    tile.block = {row, col, std::min(tiling_.rows, product_.rows - row),
                  std::min(tiling_.cols, product_.cols - col)};
    tile.begin = slice * tiling_.slice_depth;
    tile.end = std::min(tile.begin + tiling_.slice_depth, product_.depth);
    tile.compute = product_.compute;
    tile.block_depth = tiling_.block_depth;
    const Sink sink = partials_ ? PartialSink(slice) : product_.sink;
    MultiplyTile(kernels_, tile, ThreadScratch(),
                 [this, &sink](Index, Block strip, float* totals, Index stride) {
                   if (micro_.scale)
                     micro_.scale(totals, stride, strip, product_.left.scales, product_.right.scales);
                   kernels_.write_back(totals, stride, strip, sink);
                 });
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

  const Product& product_;
  const Kernels& kernels_;
  const Microkernel& micro_;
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
  for (const Product& product : products) {
    const bool has_sums = product.left.sums.result.data || product.right.sums.result.data;
    if ((product.rows == 0 || product.cols == 0) && !has_sums) continue;
    // Each cut makes it pack an operand again, so one product among many is cut only as its share needs.
    const double share = TileCost(product, product.rows, product.cols, product.depth) / std::max(work, 1.0);
    const auto own = static_cast<Index>(std::ceil(kCutsForEachShare * share * static_cast<double>(threads)));
    jobs.push_back(std::make_unique<Job>(product, context.kernels, std::clamp<Index>(own, 1, threads)));
  }
  // Short tasks go last, where they fill the gaps.
  std::stable_sort(jobs.begin(), jobs.end(),
                   [](const auto& a, const auto& b) { return a->task_cost() > b->task_cost(); });
  std::vector<Index> firsts{0};
  for (const auto& job : jobs) firsts.push_back(firsts.back() + job->tasks());

  ParallelFor(context, threads, firsts.back(), [&](Index task) {
    const auto job = std::upper_bound(firsts.begin(), firsts.end(), task) - firsts.begin() - 1;
    jobs[job]->RunTask(task - firsts[job]);
  });
  for (const auto& job : jobs) job->Finish(context);
}

}  // namespace jaxops
