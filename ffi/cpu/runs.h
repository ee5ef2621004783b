// Shares out a matrix's elements among threads. Short rows that end in part of a vector are run together, as
// one long row.
#pragma once

#include <algorithm>

#include "cpu/parallel.h"

namespace jaxops {

inline constexpr Index kMaxNarrowElements = 2048;

// A partly filled vector costs as much as several whole ones.
inline bool IsNarrow(Index cols) { return cols < 16 * kMaxWidth && cols % kMaxWidth != 0; }

inline constexpr double kElementwiseCost = 32;
// Long tasks keep each thread's streams sequential, and its page faults on pages of its own.
inline constexpr Index kTasksPerThread = 8;

// Calls run(row, col, count) for contiguous runs that cover the matrix.
template <typename Run>
void ForEachRun(const Context& context, Index rows, Index cols, Run run) {
  constexpr Index kAlignment = 128;
  const Index size = rows * cols;
  if (size == 0) return;
  const Index threads = UsefulThreads(context, kElementwiseCost * static_cast<double>(size));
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
      UsefulThreads(context, 2 * kElementwiseCost * static_cast<double>(blocks * rows * cols));
  const Index total = blocks * groups, tasks = std::min(total, threads * kTasksPerThread);
  ParallelFor(context, threads, tasks, [&](Index task) {
    for (Index group = total * task / tasks; group < total * (task + 1) / tasks; ++group) {
      const Index first = group % groups * step;
      run(group / groups * rows + first, std::min(step, rows - first));
    }
  });
}

// Fills `cols` elements with each of `rows` values, and up to 3 more after the last.
template <typename T>
void RepeatEach(const T* values, Index rows, Index cols, T* to) {
  for (Index row = 0; row < rows; ++row, to += cols) {
    const T value = values[row];
    for (Index col = 0; col < cols; col += 4) to[col] = to[col + 1] = to[col + 2] = to[col + 3] = value;
  }
}

// Repeats the first `period` elements until there are `count`.
template <typename T>
void RepeatAll(T* values, Index period, Index count) {
  for (Index done = period; done < count; done *= 2)
    std::copy_n(values, std::min(done, count - done), values + done);
}

}  // namespace jaxops
