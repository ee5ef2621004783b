// Lets tasks add to the same sums in a fixed order, with no copy of the sums for each.
#pragma once

#include <atomic>
#include <limits>
#include <thread>
#include <vector>

#include "cpu/types.h"

namespace jaxops {

// Every task goes through the same steps. One may wait only for a task that ParallelFor started before it.
// That one is running or done, so no wait lasts.
class Turns {
 public:
  explicit Turns(Index tasks) : done_(tasks) {}

  void Await(Index task, Index step) const {
    while (done_[task].steps.load(std::memory_order_acquire) <= step) std::this_thread::yield();
  }
  void Finish(Index task, Index step) { done_[task].steps.store(step + 1, std::memory_order_release); }
  // For a task that has failed.
  void Abandon(Index task) { Finish(task, std::numeric_limits<Index>::max() - 1); }

 private:
  struct alignas(64) Progress {
    std::atomic<Index> steps{0};
  };
  std::vector<Progress> done_;
};

}  // namespace jaxops
