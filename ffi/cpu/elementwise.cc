#include "cpu/elementwise.h"

#include <algorithm>
#include <cstring>

#include "cpu/arrays.h"
#include "cpu/narrow_rows.h"

namespace jaxops {
namespace {

constexpr double kCostPerElement = 32;
// Long tasks keep each thread's streams sequential, and its page faults on pages of its own.
constexpr Index kTasksPerThread = 8;

// Calls run(row, col, count) for contiguous runs that cover the matrix.
template <typename Run>
void ForEachRun(const Context& context, Index rows, Index cols, Run run) {
  constexpr Index kAlignment = 128;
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

// Calls run(row, count) for groups of at most kMaxNarrowElements, within each block of narrow rows.
template <typename Run>
void ForEachGroupOfRows(const Context& context, Index blocks, Index rows, Index cols, Run run) {
  const Index step = kMaxNarrowElements / cols, groups = CeilDiv(rows, step);
  const Index threads =
      UsefulThreads(context, 2 * kCostPerElement * static_cast<double>(blocks * rows * cols));
  const Index total = blocks * groups, tasks = std::min(total, threads * kTasksPerThread);
  ParallelFor(context, threads, tasks, [&](Index task) {
    for (Index group = total * task / tasks; group < total * (task + 1) / tasks; ++group) {
      const Index first = group % groups * step;
      run(group / groups * rows + first, std::min(step, rows - first));
    }
  });
}

void RunNarrowGlu(const Context& context, const Glu& g) {
  ForEachGroupOfRows(context, 1, g.rows, g.cols, [&](Index row, Index count) {
    alignas(64) char up[4 * kMaxNarrowElements + kSpareBytes], gate[sizeof up], dup[sizeof up],
        dgate[sizeof up];
    const Index at = row * g.cols;
    SplitPairs(From(g.x, 2 * at).data, count, Bytes(g.x.dtype, g.cols), up, gate);
    context.kernels.gated({g.activation,
                           {gate, g.x.dtype},
                           {up, g.x.dtype},
                           From(g.dout, at),
                           From(g.out, at),
                           {dgate, g.dx.dtype},
                           {dup, g.dx.dtype}},
                          count * g.cols);
    if (g.dx.data) JoinPairs(From(g.dx, 2 * at).data, count, Bytes(g.dx.dtype, g.cols), dup, dgate);
  });
}

DropoutRow RowOf(const Dropout& d, Index row, Index col) {
  const std::uint32_t* settings = d.settings + row / d.rows * kDropoutSettings;
  const auto column = static_cast<std::uint32_t>(settings[2] + (d.broadcast_columns ? 0 : col));
  DropoutRow parameters{{settings[0], settings[1]}, d.row_numbers[row], column, settings[3], 0,
                        d.broadcast_columns};
  std::memcpy(&parameters.scale, settings + 4, sizeof(float));
  return parameters;
}

void RunNarrowDropout(const Context& context, const Dropout& d) {
  ForEachGroupOfRows(context, d.examples, d.rows, d.cols, [&](Index row, Index count) {
    const DropoutRow first = RowOf(d, row, 0);
    std::uint32_t rows[kMaxNarrowElements + kMaxWidth] = {}, columns[kMaxNarrowElements] = {};
    RepeatEach(d.row_numbers + row, count, d.cols, rows);
    for (Index col = 0; col < d.cols; ++col)
      columns[col] = first.first_column + (d.broadcast_columns ? 0 : col);
    RepeatAll(columns, d.cols, count * d.cols);
    context.kernels.dropout_anywhere(first, rows, columns, From(d.x, row * d.cols), From(d.out, row * d.cols),
                                     count * d.cols);
  });
}

}  // namespace

void RunGated(const Context& context, const Gated& a, Index size) {
  ForEachRun(context, 1, size, [&](Index, Index at, Index count) {
    context.kernels.gated({a.activation, From(a.gate, at), From(a.up, at), From(a.dout, at), From(a.out, at),
                           From(a.dgate, at), From(a.dup, at)},
                          count);
  });
}

void RunGlu(const Context& context, const Glu& g) {
  if (IsNarrow(g.cols)) return RunNarrowGlu(context, g);
  ForEachRun(context, g.rows, g.cols, [&](Index row, Index col, Index count) {
    const Index at = row * g.cols + col, up = at + row * g.cols, gate = up + g.cols;
    context.kernels.gated({g.activation, From(g.x, gate), From(g.x, up), From(g.dout, at), From(g.out, at),
                           From(g.dx, gate), From(g.dx, up)},
                          count);
  });
}

void RunDropout(const Context& context, const Dropout& d) {
  // On wider rows, sharing each hash gains more.
  if (IsNarrow(d.cols) && d.cols < 2 * kMaxWidth) return RunNarrowDropout(context, d);
  ForEachRun(context, d.examples * d.rows, d.cols, [&](Index row, Index col, Index count) {
    const Index at = row * d.cols + col;
    context.kernels.dropout(RowOf(d, row, col), From(d.x, at), From(d.out, at), count);
  });
}

}  // namespace jaxops
