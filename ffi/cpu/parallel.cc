#include "cpu/parallel.h"

#include <algorithm>
#include <atomic>
#include <chrono>
#include <condition_variable>
#include <cstdlib>
#include <exception>
#include <memory>
#include <mutex>
#include <new>
#include <thread>

#if defined(__x86_64__)
#include <xmmintrin.h>
#endif
#if defined(__linux__)
#include <sys/mman.h>
#endif

namespace jaxops {
namespace {

constexpr std::size_t kHugePageBytes = 2 << 20;

// Flushes float32 subnormals to zero, as XLA does, so that results don't depend on the mode of
// whichever thread took a task.
class FlushSubnormals {
 public:
  FlushSubnormals() : saved_(Get()) { Set(saved_ | kFlush); }
  ~FlushSubnormals() { Set(saved_); }

 private:
#if defined(__x86_64__)
  static constexpr std::uint64_t kFlush = 0x8040;
  static std::uint64_t Get() { return _mm_getcsr(); }
  static void Set(std::uint64_t mode) { _mm_setcsr(static_cast<unsigned>(mode)); }
#elif defined(__aarch64__)
  static constexpr std::uint64_t kFlush = 1 << 24;
  static std::uint64_t Get() {
    std::uint64_t mode;
    __asm__ volatile("mrs %0, fpcr" : "=r"(mode));
    return mode;
  }
  static void Set(std::uint64_t mode) { __asm__ volatile("msr fpcr, %0" : : "r"(mode)); }
#else
  static constexpr std::uint64_t kFlush = 0;
  static std::uint64_t Get() { return 0; }
  static void Set(std::uint64_t) {}
#endif
  std::uint64_t saved_;
};

// Shared with the helpers, which may start after the call has returned and then find no task.
class Queue {
 public:
  Queue(Index count, const std::function<void(Index)>& task) : count_(count), task_(&task) {}

  void Drain() {
    FlushSubnormals flush;
    for (Index i = next_++; i < count_; i = next_++) {
      try {
        (*task_)(i);
      } catch (...) {
        std::lock_guard lock(mutex_);
        error_ = std::current_exception();
      }
      if (++finished_ == count_) {
        std::lock_guard lock(mutex_);
        all_finished_.notify_one();
      }
    }
  }

  void Wait() {
    // Waking from sleep takes about as long as this, so short waits spin.
    const auto deadline = std::chrono::steady_clock::now() + std::chrono::microseconds(100);
    while (finished_ < count_ && std::chrono::steady_clock::now() < deadline) {
      std::this_thread::yield();
    }
    std::unique_lock lock(mutex_);
    all_finished_.wait(lock, [&] { return finished_ == count_; });
    if (error_) std::rethrow_exception(std::move(error_));
  }

 private:
  const Index count_;
  const std::function<void(Index)>* task_;
  std::atomic<Index> next_{0}, finished_{0};
  std::mutex mutex_;
  std::condition_variable all_finished_;
  std::exception_ptr error_;
};

}  // namespace

Index UsefulThreads(const Context& context, double work) {
  constexpr double kWorkPerThread = 2e6;  // About 50 microseconds: what it costs to wake a thread.
  const auto most = static_cast<double>(std::max<Index>(context.threads, 1));
  return static_cast<Index>(std::clamp(work / kWorkPerThread, 1.0, most));
}

void ParallelFor(const Context& context, Index threads, Index count, const std::function<void(Index)>& task) {
  const auto queue = std::make_shared<Queue>(count, task);
  try {
    for (Index helper = 1; helper < std::min(threads, count); ++helper) {
      context.schedule([queue] { queue->Drain(); });
    }
  } catch (const std::bad_alloc&) {
    // Helpers already running use `task`, so finish the work with those.
  }
  queue->Drain();
  queue->Wait();
}

void* ThreadScratch() {
  thread_local std::unique_ptr<void, void (*)(void*)> scratch(nullptr, std::free);
  if (!scratch) {
    scratch.reset(std::aligned_alloc(kHugePageBytes, kScratchBytes));
    if (!scratch) throw std::bad_alloc();
    // In a huge page a packed block is physically contiguous, so it can't evict itself from L2.
    PreferHugePages(scratch.get(), kScratchBytes);
  }
  return scratch.get();
}

void PreferHugePages([[maybe_unused]] void* data, [[maybe_unused]] std::size_t bytes) {
#if defined(MADV_HUGEPAGE)
  const auto address = reinterpret_cast<std::uintptr_t>(data);
  const std::uintptr_t begin = (address + kHugePageBytes - 1) / kHugePageBytes * kHugePageBytes;
  const std::uintptr_t end = (address + bytes) / kHugePageBytes * kHugePageBytes;
  if (begin < end) madvise(reinterpret_cast<void*>(begin), end - begin, MADV_HUGEPAGE);
#endif
}

}  // namespace jaxops
