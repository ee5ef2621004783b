// Threads take whole rows. The parameters' gradients are summed in slices of rows, as in cpu/slices.h.
#include "cpu/norm/norm.h"

#include <algorithm>
#include <memory>

#include "cpu/runs.h"
#include "cpu/slices.h"

namespace jaxops {
namespace {

// The fewest rows keep the slices small beside the input, and the most keep a float32 sum accurate.
constexpr Index kFewestRowsPerSlice = 32, kMostRowsPerSlice = 256, kTargetSlices = 32;

// Rows of floats, left unset. Each starts on a cache line and has room for whole vectors.
class Vectors {
 public:
  Vectors(Index count, Index cols)
      : stride_(RoundUp(cols, kMaxWidth)), memory_(new Line[count * stride_ / kMaxWidth]) {}

  Index stride() const { return stride_; }
  float* operator[](Index row) const { return reinterpret_cast<float*>(memory_.get()) + row * stride_; }

 private:
  struct alignas(64) Line {
    float values[kMaxWidth];
  };
  Index stride_;
  std::unique_ptr<Line[]> memory_;
};

// offset + values, in float32.
Vectors Widened(const Kernels& kernels, Input values, float offset, Index cols) {
  Vectors wide(1, cols);
  std::fill_n(wide[0], wide.stride(), offset);
  if (!values.data) return wide;
  Sink sink;
  sink.result = {wide[0], DType::kF32};
  sink.addend = values;
  kernels.write_back(wide[0], 0, {0, 0, 1, cols}, sink);
  return wide;
}

Vectors Widened(const Kernels& kernels, Gain gain, Index cols) {
  return Widened(kernels, gain.scale, gain.scale.data ? gain.offset : 1, cols);
}

template <typename T>
T* From(T* values, Index start) {
  return values ? values + start : nullptr;
}

NormRows Rows(const NormRows& a, Index first, Index count) {
  return {a.centres, count, a.cols, From(a.x, first * a.cols), From(a.residual, first * a.cols)};
}

// Calls run(first, end) for ranges that cover `count` equal parts of the input.
template <typename Run>
void ShareOut(const Context& context, const NormRows& input, Index count, Run run) {
  const Index threads =
      UsefulThreads(context, kElementwiseCost * static_cast<double>(input.rows * input.cols));
  const Index tasks = std::min(count, threads == 1 ? 1 : threads * kTasksPerThread);
  ParallelFor(context, threads, tasks,
              [&](Index task) { run(count * task / tasks, count * (task + 1) / tasks); });
}

void WriteGradient(const Context& context, const Vectors& slices, Index count, Index cols, Output to) {
  if (!to.data) return;
  const Index threads = UsefulThreads(context, kElementwiseCost * static_cast<double>(count * cols));
  ParallelFor(context, threads, CeilDiv(cols, kBlockCols), [&](Index block) {
    const Index first = block * kBlockCols;
    Sink sink;
    sink.result = From(to, first);
    WriteSumOfSlices(context.kernels, slices[0] + (count ? first : 0), count, slices.stride(), 0,
                     std::min(kBlockCols, cols - first), sink);
  });
}

}  // namespace

void RunNormForward(const Context& context, const NormForward& a, Gain gain, Input bias) {
  const Index cols = a.input.cols;
  const Vectors gains = Widened(context.kernels, gain, cols);
  const Vectors biases = Widened(context.kernels, bias, 0, bias.data ? cols : 0);
  ShareOut(context, a.input, a.input.rows, [&](Index row, Index end) {
    context.kernels.norm->forward({Rows(a.input, row, end - row), a.epsilon, From(a.out, row * cols),
                                   From(a.sum, row * cols), From(a.mean, row), From(a.rstd, row)},
                                  gains[0], bias.data ? biases[0] : nullptr);
  });
}

void RunNormBackward(const Context& context, const NormBackward& a, Gain gain, Output dscale, Output dbias) {
  const Index rows = a.input.rows, cols = a.input.cols;
  const Index step = dscale.data || dbias.data
                         ? std::clamp(CeilDiv(rows, kTargetSlices), kFewestRowsPerSlice, kMostRowsPerSlice)
                         : std::clamp<Index>(rows / kTargetSlices, 1, kMostRowsPerSlice);
  const Index slices = CeilDiv(rows, step);
  const Vectors gains = Widened(context.kernels, gain, cols);
  const Vectors scale_sums(dscale.data ? slices : 0, cols), bias_sums(dbias.data ? slices : 0, cols);
  const auto zeroed = [](const Vectors& sums, Index slice) {
    std::fill_n(sums[slice], sums.stride(), 0.0f);
    return sums[slice];
  };
  ShareOut(context, a.input, slices, [&](Index slice, Index end) {
    for (; slice < end; ++slice) {
      const Index row = slice * step, at = row * cols;
      context.kernels.norm->backward(
          {Rows(a.input, row, std::min(step, rows - row)), From(a.dout, at), From(a.dsum, at),
           From(a.mean, row), From(a.rstd, row), From(a.dx, at), From(a.dresidual, at)},
          gains[0], dscale.data ? zeroed(scale_sums, slice) : nullptr,
          dbias.data ? zeroed(bias_sums, slice) : nullptr);
    }
  });
  WriteGradient(context, scale_sums, slices, cols, dscale);
  WriteGradient(context, bias_sums, slices, cols, dbias);
}

}  // namespace jaxops
