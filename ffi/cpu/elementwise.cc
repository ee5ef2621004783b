#include "cpu/elementwise.h"

#include <algorithm>
#include <cstring>

#include "cpu/arrays.h"

namespace jaxops {
namespace {

// Calls run(row, col, count) for contiguous runs that cover the matrix.
template <typename Run>
void ForEachRun(const Context& context, Index rows, Index cols, Run run) {
  constexpr double kCostPerElement = 32;
  // Long tasks keep each thread's streams sequential, and its page faults on pages of its own.
  constexpr Index kTasksPerThread = 8, kAlignment = 128;
  const Index size = rows * cols;
  if (size == 0) return;
  const Index threads = UsefulThreads(context, kCostPerElement * static_cast<double>(size));
  const Index task_size = RoundUp(CeilDiv(size, threads == 1 ? 1 : threads * kTasksPerThread), kAlignment);
  ParallelFor(context, threads, CeilDiv(size, task_size), [&](Index task) {
    const Index end = std::min(size, (task + 1) * task_size);
    for (Index at = task * task_size; at < end;) {
      const Index col = at % cols, count = std::min(cols - col, end - at);
      run(at / cols, col, count);
      at += count;
    }
  });
}

}  // namespace

void RunGated(const Context& context, const Gated& a, Index rows, Index cols, Index stride) {
  ForEachRun(context, rows, cols, [&](Index row, Index col, Index count) {
    const Index strided = row * stride + col, dense = row * cols + col;
    context.kernels.gated({a.activation, From(a.gate, strided), From(a.up, strided), From(a.dout, dense),
                           From(a.out, dense), From(a.dgate, strided), From(a.dup, strided)},
                          count);
  });
}

void RunDropout(const Context& context, const Dropout& d) {
  ForEachRun(context, d.examples * d.rows, d.cols, [&](Index row, Index col, Index count) {
    const std::uint32_t* settings = d.settings + row / d.rows * kDropoutSettings;
    const auto column = static_cast<std::uint32_t>(settings[2] + (d.broadcast_columns ? 0 : col));
    DropoutRow parameters{{settings[0], settings[1]}, d.row_numbers[row], column, settings[3], 0,
                          d.broadcast_columns};
    std::memcpy(&parameters.scale, settings + 4, sizeof(float));
    context.kernels.dropout(parameters, From(d.x, row * d.cols + col), From(d.out, row * d.cols + col),
                            count);
  });
}

}  // namespace jaxops
