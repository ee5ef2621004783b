#include "cpu/group_norm/group_norm.h"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "cpu/group_norm/kernels.h"
#include "cpu/runs.h"

namespace jaxops {
namespace {

// Sums go on in float32 for this many rows, and then in double.
constexpr Index kRowsPerSum = 256;
constexpr Index kSliceElements = 128 << 10, kMaxSlices = 64;

// Two passes over each example, with a step on its channels' sums between them. Slices depend on the shape
// alone.
class Passes {
 public:
  explicit Passes(const GroupNorm& norm) : norm_(norm) {
    // Rows that end in part of a vector are run together.
    const Index fold = std::gcd(kMaxWidth / std::gcd(norm.channels, kMaxWidth), norm.rows);
    cols = fold * norm.channels, rows_ = norm.rows / fold;
    slices_ = std::clamp<Index>(rows_ * cols / kSliceElements, 1, std::min(kMaxSlices, rows_));
  }

  // `count` arrays of a number for each column.
  std::vector<float> NewColumns(Index count) const { return std::vector<float>(count * room()); }
  Index room() const { return RoundUp(cols, kMaxWidth); }

  // add(example, first row, end, scratch columns, two sums for each channel); between(example, those sums)
  // gives columns for finish(first row, end, those columns).
  template <typename Add, typename Between, typename Finish>
  void Run(const Context& context, Add add, Between between, Finish finish) const {
    const Index threads =
        UsefulThreads(context, 2 * kElementwiseCost * static_cast<double>(norm_.examples * rows_ * cols));
    const auto example = [&](Index number, Index helpers) {
      const Index size = 2 * norm_.channels;
      const auto edge = [&](Index slice) { return number * rows_ + rows_ * slice / slices_; };
      std::vector<double> sums(slices_ * size);
      ParallelFor(context, helpers, slices_, [&](Index slice) {
        std::vector<float> scratch = NewColumns(3);
        for (Index row = edge(slice); row < edge(slice + 1); row += kRowsPerSum) {
          add(number, row, std::min(row + kRowsPerSum, edge(slice + 1)), scratch.data(), &sums[slice * size]);
        }
      });
      for (Index slice = 1; slice < slices_; ++slice) {
        for (Index i = 0; i < size; ++i) sums[i] += sums[slice * size + i];
      }
      std::vector<float> columns;
      ParallelFor(context, 1, 1, [&](Index) { columns = between(number, sums.data()); });
      // What the first pass read last is still in cache.
      ParallelFor(context, helpers, slices_, [&](Index task) {
        finish(edge(slices_ - 1 - task), edge(slices_ - task), columns.data());
      });
    };
    if (norm_.examples >= std::min(slices_, 2 * threads) && norm_.examples > 1) {
      return ParallelFor(context, threads, norm_.examples, [&](Index number) { example(number, 1); });
    }
    for (Index number = 0; number < norm_.examples; ++number) example(number, threads);
  }

  // Calls visit(column, channel).
  template <typename Visit>
  void ForEachColumn(Visit visit) const {
    for (Index col = 0; col < cols; col += norm_.channels) {
      for (Index channel = 0; channel < norm_.channels; ++channel) visit(col + channel, channel);
    }
  }

  // The centre, the gain and the offset, with room for two more.
  template <typename T>
  std::vector<float> Coefficients(Index example, GroupStatistics<T> statistics) const {
    std::vector<float> columns = NewColumns(5);
    const Index size = norm_.channels / norm_.groups;
    for (Index group = 0, at = example * norm_.groups; group < norm_.groups; ++group, ++at) {
      const float rstd = 1 / std::sqrt(statistics.variance[at] + norm_.epsilon);
      for (Index i = group * size; i < (group + 1) * size; ++i) {
        const float gain = norm_.scale ? rstd * norm_.scale[i] : rstd;
        columns[i] = statistics.mean[at], columns[room() + i] = gain;
        columns[2 * room() + i] = (norm_.bias ? norm_.bias[i] : 0) - statistics.remainder[at] * gain;
      }
    }
    for (Index i = 0; i < 3; ++i) RepeatAll(&columns[i * room()], norm_.channels, cols);
    return columns;
  }

  Normalised Job(const float* columns, Input out = {}) const {
    return {norm_.x,          norm_.residual,      out, norm_.activation, cols, columns,
            columns + room(), columns + 2 * room()};
  }

  Index cols;

 private:
  const GroupNorm& norm_;
  Index rows_, slices_;
};

}  // namespace

void GroupNormForward(const Context& context, const GroupNorm& norm, Output out,
                      GroupStatistics<float> statistics) {
  const GroupNormKernels& kernels = *context.kernels.group_norm;
  const Passes passes(norm);
  const Index channels = norm.channels, size = channels / norm.groups, room = passes.room();
  // The sums are taken about each example's first row, so that a large mean doesn't cancel in them.
  std::vector<float> origins(norm.examples * channels + kMaxWidth);
  const Source first_rows{norm.x, norm.rows * channels, DType::kF32, Activation::kIdentity, {}};
  context.kernels.pack.plain(first_rows, {0, 0, norm.examples, channels},
                             {origins.data(), channels, context.kernels.tile_cols}, nullptr);

  const auto add = [&](Index example, Index first, Index end, float* centre, double* totals) {
    const float *sums = centre + room, *squares = sums + room, *origin = &origins[example * channels];
    kernels.moments(norm.x, passes.cols, first, end, centre, centre + room, centre + 2 * room);
    const auto count = static_cast<double>(end - first);
    passes.ForEachColumn([&](Index col, Index channel) {
      const double shift = static_cast<double>(centre[col]) - origin[channel];
      totals[channel] += sums[col] + count * shift;
      totals[channels + channel] += squares[col] + shift * (2.0 * sums[col] + count * shift);
    });
  };
  const auto between = [&](Index example, const double* totals) {
    const auto rows = static_cast<double>(norm.rows), count = rows * static_cast<double>(size);
    const float* const origin = &origins[example * channels];
    for (Index first = 0, at = example * norm.groups; first < channels; first += size, ++at) {
      double sum = 0, squares = 0;
      for (Index i = first; i < first + size; ++i) {
        const double shift = static_cast<double>(origin[i]) - origin[first];
        sum += totals[i] + rows * shift;
        squares += totals[channels + i] + shift * (2 * totals[i] + rows * shift);
      }
      const double mean = origin[first] + sum / count, variance = (squares - sum * sum / count) / count;
      statistics.mean[at] = static_cast<float>(mean);
      statistics.remainder[at] = static_cast<float>(mean - statistics.mean[at]);
      statistics.variance[at] = static_cast<float>(variance < 0 ? 0 : variance);
    }
    return passes.Coefficients(example, statistics);
  };
  passes.Run(context, add, between, [&](Index first, Index end, const float* columns) {
    if (out.data) kernels.normalise(passes.Job(columns), first, end, out);
  });
}

void GroupNormBackward(const Context& context, const GroupNorm& norm, GroupStatistics<const float> statistics,
                       const GroupNormGradients& gradients) {
  const GroupNormKernels& kernels = *context.kernels.group_norm;
  const Passes passes(norm);
  const Index channels = norm.channels, size = channels / norm.groups, room = passes.room();
  std::vector<std::vector<float>> coefficients(norm.examples);
  std::vector<double> parts(norm.examples * 2 * channels);  // Of dbias and dscale.
  const Index threads =
      UsefulThreads(context, 8 * kElementwiseCost * static_cast<double>(norm.examples * channels));
  ParallelFor(context, threads, norm.examples,
              [&](Index example) { coefficients[example] = passes.Coefficients(example, statistics); });

  const auto add = [&](Index example, Index first, Index end, float* sums, double* totals) {
    kernels.correlate(passes.Job(coefficients[example].data(), gradients.out), first, end, gradients.dout,
                      sums, sums + room);
    passes.ForEachColumn([&](Index col, Index channel) {
      totals[channel] += sums[col], totals[channels + channel] += sums[room + col];
    });
  };
  const auto between = [&](Index example, const double* totals) {
    std::vector<float> columns = std::move(coefficients[example]);
    double* const own = &parts[example * 2 * channels];
    const auto count = static_cast<double>(norm.rows * size);
    for (Index first = 0, at = example * norm.groups; first < channels; first += size, ++at) {
      const double rstd = 1 / std::sqrt(static_cast<double>(statistics.variance[at]) + norm.epsilon),
                   remainder = statistics.remainder[at];
      double shared = gradients.dmean ? gradients.dmean[at] : 0,
             along = gradients.dvariance ? 2 * gradients.dvariance[at] : 0;
      for (Index i = first; i < first + size; ++i) {
        own[i] = totals[i], own[channels + i] = (totals[channels + i] - remainder * totals[i]) * rstd;
        const double gain = columns[room + i];
        shared -= gain * own[i], along -= gain * rstd * own[channels + i];
      }
      std::fill_n(&columns[3 * room + first], size, static_cast<float>(along / count));
      std::fill_n(&columns[4 * room + first], size, static_cast<float>((shared - along * remainder) / count));
    }
    for (Index i : {3, 4}) RepeatAll(&columns[i * room], channels, passes.cols);
    return columns;
  };
  passes.Run(context, add, between, [&](Index first, Index end, const float* columns) {
    if (!gradients.dx.data && !gradients.dresidual.data) return;
    kernels.differentiate(passes.Job(columns, gradients.out), first, end, gradients.dout,
                          {gradients.dx, gradients.dresidual, columns + 3 * room, columns + 4 * room});
  });

  std::vector<double> totals(2 * channels);
  for (Index example = 0; example < norm.examples; ++example) {
    for (Index i = 0; i < 2 * channels; ++i) totals[i] += parts[example * 2 * channels + i];
  }
  if (gradients.dbias) std::copy_n(totals.begin(), channels, gradients.dbias);
  if (gradients.dscale) std::copy_n(totals.begin() + channels, channels, gradients.dscale);
}

}  // namespace jaxops
