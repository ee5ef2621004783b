// Running tasks on a thread pool that we don't own, and the memory that they work in.
#pragma once

#include <cstddef>
#include <functional>

#include "cpu/arrays.h"
#include "cpu/kernels.h"

namespace jaxops {

// What a call runs with.
struct Context {
  const Kernels& kernels;
  Index threads;
  std::function<void(std::function<void()>)> schedule;
};

// How many threads are worth waking for `work`, counted in multiply-adds of a matrix product.
Index UsefulThreads(const Context& context, double work);

// Runs task(0) ... task(count - 1), started in that order, and rethrows an exception from any.
// The caller takes tasks too and never waits for one that has not started, so a busy pool can't
// deadlock it.
void ParallelFor(const Context& context, Index threads, Index count, const std::function<void(Index)>& task);

inline constexpr std::size_t kScratchBytes = 8 << 20;

// This thread's kScratchBytes. It is kept for the thread's life, since faulting the pages in anew
// would cost more than a small product. Throws std::bad_alloc.
void* ThreadScratch();

// Asks the system to back the huge pages that lie within a range with huge pages.
void PreferHugePages(void* data, std::size_t bytes);

}  // namespace jaxops
