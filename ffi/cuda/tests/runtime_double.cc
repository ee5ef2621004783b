// The CUDA runtime of the double. A block's threads are fibers that switch at its barriers.
#include <ucontext.h>

#include <atomic>
#include <cstdlib>
#include <cstring>
#include <map>
#include <mutex>
#include <vector>

#include "cpu/handlers/call.h"
#include "cuda/tests/double.h"

namespace {

struct Fiber {
  ucontext_t context;
  bool finished;
  std::vector<char> stack = std::vector<char>(64 << 10);
};

// One grid runs at a time, so its state can be global.
std::mutex grid_mutex;
uint3 threadIdx, blockIdx;
ucontext_t scheduler;
std::vector<Fiber> fibers;

void __syncthreads() { swapcontext(&fibers[threadIdx.x].context, &scheduler); }

}  // namespace

#undef __shared__
#define __shared__ static
#define __launch_bounds__(...)
#include "cuda/epilogue.cu"

namespace jaxops::test {
namespace {

std::mutex log_mutex;
std::map<std::string, int, std::less<>> calls;
std::string failing;
std::atomic<int> device{0};
std::atomic<bool> reversed{false};

void (*kernel)(gpu::Pass);
gpu::Pass pass;

// Each thread runs on to its next barrier before another starts, so a missing barrier reads stale data
// in one of the two orders. False if only some threads reach a barrier.
bool RunBlock() {
  for (Fiber& fiber : fibers) {
    fiber.finished = false;
    getcontext(&fiber.context);
    fiber.context.uc_stack = {fiber.stack.data(), 0, fiber.stack.size()};
    fiber.context.uc_link = &scheduler;
    makecontext(
        &fiber.context,
        [] {
          kernel(pass);
          fibers[threadIdx.x].finished = true;
        },
        0);
    fiber.context.uc_stack = {};  // Or the address sanitizer clears the stack's shadow at every switch.
  }
  std::size_t finished = 0;
  while (!finished) {
    for (unsigned i = 0; i < fibers.size(); ++i) {
      threadIdx.x = reversed ? fibers.size() - 1 - i : i;
      swapcontext(&scheduler, &fibers[threadIdx.x].context);
      finished += fibers[threadIdx.x].finished;
    }
  }
  return finished == fibers.size();
}

}  // namespace

cudaStream_t XlaStream() { return reinterpret_cast<cudaStream_t>(&scheduler); }

bool Fails(std::string_view function) {
  const std::lock_guard lock(log_mutex);
  ++calls[std::string(function)];
  return function == failing;
}

}  // namespace jaxops::test

using namespace jaxops::test;

cudaError_t cudaLaunchKernel(const void* function, dim3 grid, dim3 block, void** arguments, size_t,
                             cudaStream_t stream) {
  if (Fails(__func__) || stream != XlaStream() || grid.x == 0) return cudaErrorInvalidValue;
  const std::lock_guard lock(grid_mutex);
  kernel = reinterpret_cast<decltype(kernel)>(const_cast<void*>(function));
  pass = *static_cast<jaxops::gpu::Pass*>(arguments[0]);
  fibers.resize(block.x);
  for (unsigned i = 0; i < grid.x; ++i) {
    blockIdx.x = reversed ? grid.x - 1 - i : i;
    if (!RunBlock()) return cudaErrorLaunchFailure;
  }
  return cudaSuccess;
}

cudaError_t cudaMemsetAsync(void* to, int byte, size_t bytes, cudaStream_t stream) {
  if (Fails(__func__) || stream != XlaStream()) return cudaErrorInvalidValue;
  std::memset(to, byte, bytes);
  return cudaSuccess;
}

cudaError_t cudaMemcpyAsync(void* to, const void* from, size_t bytes, cudaMemcpyKind, cudaStream_t stream) {
  if (Fails(__func__) || stream != XlaStream()) return cudaErrorInvalidValue;
  std::memcpy(to, from, bytes);
  return cudaSuccess;
}

cudaError_t cudaGetDevice(int* ordinal) {
  *ordinal = device;
  if (Fails("starting on an old driver")) return cudaErrorInsufficientDriver;
  return Fails(__func__) ? cudaErrorInvalidValue : cudaSuccess;
}

cudaError_t cudaDriverGetVersion(int* version) {
  *version = Fails("updating the driver") ? 12040 : CUDART_VERSION;
  return cudaSuccess;
}

const char* cudaGetErrorString(cudaError_t) { return "refused by the double"; }

JAXOPS_EXPORT XLA_FFI_Error* jaxops_cuda_linear_backward(XLA_FFI_CallFrame*);

// The real handler, called by XLA's CPU back end, which has no stream to give it.
JAXOPS_EXPORT XLA_FFI_Error* double_linear_backward(XLA_FFI_CallFrame* frame) {
  XLA_FFI_Api api = *frame->api;
  api.XLA_FFI_Stream_Get = [](XLA_FFI_Stream_Get_Args* arguments) -> XLA_FFI_Error* {
    arguments->stream = XlaStream();
    return nullptr;
  };
  XLA_FFI_CallFrame with_stream = *frame;
  with_stream.api = &api;
  return jaxops_cuda_linear_backward(&with_stream);
}

JAXOPS_EXPORT void double_reset(int current_device, bool reverse_order, const char* function_to_fail) {
  const std::lock_guard lock(log_mutex);
  calls.clear();
  device = current_device;
  reversed = reverse_order;
  failing = function_to_fail;
}

JAXOPS_EXPORT int double_calls(const char* function) {
  const std::lock_guard lock(log_mutex);
  return calls[function];
}
