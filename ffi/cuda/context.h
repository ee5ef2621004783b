// What a call runs with, and the checks of NVIDIA's statuses.
#pragma once

#include <cuda_runtime_api.h>

#include <stdexcept>
#include <string>

#include "cpu/types.h"

namespace jaxops::gpu {

// The most that cuBLASLt asks of any address, and what it assumes of the workspace.
inline constexpr std::uint32_t kFullAlignment = 256;

struct Stream {
  cudaStream_t handle;
  // Device memory from XLA. The steps of a call run in order, so each may use all of it.
  void* workspace;
  Index workspace_bytes;
};

inline std::uint32_t Alignment(const void* data) {
  const auto address = reinterpret_cast<std::uintptr_t>(data) | kFullAlignment;
  return static_cast<std::uint32_t>(address & -address);
}

inline void Check(cudaError_t status, const char* what) {
  if (status == cudaSuccess) return;
  const bool is_build = status == cudaErrorInsufficientDriver || status == cudaErrorUnsupportedPtxVersion ||
                        status == cudaErrorNoKernelImageForDevice;
  throw std::runtime_error(std::string(what) + ": " + cudaGetErrorString(status) +
                           (is_build ? "; update NVIDIA's driver, or build jaxops with a toolkit that it "
                                       "supports and with this GPU in JAXOPS_CUDA_ARCHITECTURES"
                                     : ""));
}

}  // namespace jaxops::gpu

#define JAXOPS_CHECKED(function, ...) Check(function(__VA_ARGS__), #function)
