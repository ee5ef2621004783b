#include "cuda/matmul.h"

#include <cublasLt.h>

#include <array>
#include <map>
#include <memory>
#include <mutex>
#include <type_traits>
#include <utility>

#include "cpu/arrays.h"

namespace jaxops::gpu {
namespace {

using gpu::Check;
void Check(cublasStatus_t status, const char* what) {
  if (status != CUBLAS_STATUS_SUCCESS) {
    throw std::runtime_error(std::string(what) + ": " + cublasLtGetStatusName(status));
  }
}

template <typename Handle>
using Owned = std::unique_ptr<std::remove_pointer_t<Handle>, cublasStatus_t (*)(Handle)>;

template <typename Handle, typename Create, typename... Arguments>
Owned<Handle> Make(Create create, cublasStatus_t (*destroy)(Handle), Arguments... arguments) {
  Handle handle;
  Check(create(&handle, arguments...), "creating a cuBLASLt object");
  return {handle, destroy};
}

// cuBLASLt is column-major. It sees each of our matrices transposed, and so computes right^T left^T:
// its A is our `right` and its B our `left`.
Owned<cublasLtMatrixLayout_t> Layout(DType dtype, Index rows, Index cols, bool transposed) {
  if (transposed) std::swap(rows, cols);
  const cudaDataType type = dtype == DType::kF32   ? CUDA_R_32F
                            : dtype == DType::kF16 ? CUDA_R_16F
                                                   : CUDA_R_16BF;
  return Make(cublasLtMatrixLayoutCreate, cublasLtMatrixLayoutDestroy, type, cols, rows, cols);
}

// cuBLASLt wants an address for C even when beta is 0.
const void* Addend(const Matmul& matmul) {
  return matmul.addend.data ? matmul.addend.data : matmul.result.data;
}

struct Plan {
  Owned<cublasLtMatmulDesc_t> operation;
  Owned<cublasLtMatrixLayout_t> a, b, result;
  cublasLtMatmulAlgo_t algorithm;
};

Plan MakePlan(cublasLtHandle_t handle, const Matmul& matmul, std::uint64_t workspace_bytes) {
  const auto& [rows, cols, depth, left, right, result, addend, tf32] = matmul;
  Plan plan{Make(cublasLtMatmulDescCreate, cublasLtMatmulDescDestroy,
                 tf32 ? CUBLAS_COMPUTE_32F_FAST_TF32 : CUBLAS_COMPUTE_32F, CUDA_R_32F),
            Layout(right.values.dtype, depth, cols, right.transposed),
            Layout(left.values.dtype, rows, depth, left.transposed),
            Layout(result.dtype, rows, cols, false),
            {}};
  const auto transpose = [&plan](cublasLtMatmulDescAttributes_t which, bool transposed) {
    const cublasOperation_t operation = transposed ? CUBLAS_OP_T : CUBLAS_OP_N;
    JAXOPS_CHECKED(cublasLtMatmulDescSetAttribute, plan.operation.get(), which, &operation, sizeof operation);
  };
  transpose(CUBLASLT_MATMUL_DESC_TRANSA, right.transposed);
  transpose(CUBLASLT_MATMUL_DESC_TRANSB, left.transposed);

  const auto preference = Make(cublasLtMatmulPreferenceCreate, cublasLtMatmulPreferenceDestroy);
  const auto prefer = [&preference](cublasLtMatmulPreferenceAttributes_t which, auto value) {
    JAXOPS_CHECKED(cublasLtMatmulPreferenceSetAttribute, preference.get(), which, &value, sizeof value);
  };
  prefer(CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES, workspace_bytes);
  // The other ways to split the depth round its partial sums to the result's dtype.
  prefer(CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK, std::uint32_t{CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE});
  prefer(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES, Alignment(right.values.data));
  prefer(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_B_BYTES, Alignment(left.values.data));
  prefer(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_C_BYTES, Alignment(Addend(matmul)));
  prefer(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES, Alignment(result.data));

  cublasLtMatmulHeuristicResult_t best{};
  int found = 0;
  JAXOPS_CHECKED(cublasLtMatmulAlgoGetHeuristic, handle, plan.operation.get(), plan.a.get(), plan.b.get(),
                 plan.result.get(), plan.result.get(), preference.get(), 1, &best, &found);
  if (!found || best.state != CUBLAS_STATUS_SUCCESS) {
    throw std::runtime_error("cuBLASLt has no algorithm for a product of " + std::to_string(rows) + " x " +
                             std::to_string(depth) + " x " + std::to_string(cols) +
                             " on this GPU; give this layer implementation=\"xla\"");
  }
  plan.algorithm = best.algo;
  return plan;
}

// All that MakePlan reads.
using Key = std::array<Index, 13>;
Key KeyOf(const Matmul& matmul, Index workspace_bytes) {
  const auto& [rows, cols, depth, left, right, result, addend, tf32] = matmul;
  return {rows,
          cols,
          depth,
          left.transposed,
          right.transposed,
          static_cast<Index>(left.values.dtype),
          static_cast<Index>(result.dtype),
          tf32,
          workspace_bytes,
          Alignment(left.values.data),
          Alignment(right.values.data),
          Alignment(Addend(matmul)),
          Alignment(result.data)};
}

// A handle holds no stream or workspace, so threads can share it. Plans never change or move.
struct Device {
  std::mutex mutex;
  cublasLtHandle_t handle = nullptr;
  std::map<Key, Plan> plans;
};

Device& CurrentDevice() {
  int ordinal;
  JAXOPS_CHECKED(cudaGetDevice, &ordinal);
  static std::mutex mutex;
  // Never destroyed: at exit the driver may be gone first.
  static auto& devices = *new std::map<int, Device>;
  const std::lock_guard lock(mutex);
  return devices[ordinal];
}

std::pair<cublasLtHandle_t, const Plan&> Prepare(const Matmul& matmul, Index workspace_bytes) {
  Device& device = CurrentDevice();
  const std::lock_guard lock(device.mutex);
  if (!device.handle) device.handle = Make(cublasLtCreate, cublasLtDestroy).release();
  const Key key = KeyOf(matmul, workspace_bytes);
  auto found = device.plans.find(key);
  if (found == device.plans.end()) {
    found = device.plans.emplace(key, MakePlan(device.handle, matmul, workspace_bytes)).first;
  }
  return {device.handle, found->second};
}

// cuBLASLt refuses a leading dimension of 0.
void EnqueueEmptySum(const Stream& stream, const Matmul& matmul) {
  const Index bytes = Bytes(matmul.result.dtype, matmul.rows * matmul.cols);
  if (!matmul.addend.data) {
    JAXOPS_CHECKED(cudaMemsetAsync, matmul.result.data, 0, bytes, stream.handle);
  } else if (matmul.addend.data != matmul.result.data) {
    JAXOPS_CHECKED(cudaMemcpyAsync, matmul.result.data, matmul.addend.data, bytes, cudaMemcpyDeviceToDevice,
                   stream.handle);
  }
}

}  // namespace

Matmul Transposed(Matmul matmul) {
  std::swap(matmul.rows, matmul.cols);
  std::swap(matmul.left, matmul.right);
  for (Factor* factor : {&matmul.left, &matmul.right}) factor->transposed = !factor->transposed;
  return matmul;
}

void Enqueue(const Stream& stream, const Matmul& matmul) {
  if (matmul.rows == 0 || matmul.cols == 0) return;
  if (matmul.depth == 0) return EnqueueEmptySum(stream, matmul);
  const auto [handle, plan] = Prepare(matmul, stream.workspace_bytes);
  const float alpha = 1, beta = matmul.addend.data ? 1 : 0;
  JAXOPS_CHECKED(cublasLtMatmul, handle, plan.operation.get(), &alpha, matmul.right.values.data, plan.a.get(),
                 matmul.left.values.data, plan.b.get(), &beta, Addend(matmul), plan.result.get(),
                 matmul.result.data, plan.result.get(), &plan.algorithm, stream.workspace,
                 stream.workspace_bytes, stream.handle);
}

}  // namespace jaxops::gpu
