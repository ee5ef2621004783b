// The three functions of cuBLASLt that need a card, written from its manual: D = alpha op(A) op(B) + beta C,
// column-major. The descriptors are the real library's, which checks each attribute's size and value.
#include <cublasLt.h>

#include <cstdint>
#include <cstdlib>
#include <cstring>

#include "cuda/tests/double.h"

namespace {

using jaxops::test::Fails;

template <typename T, typename Get, typename Object, typename Attribute>
T Read(Get get, Object object, Attribute attribute) {
  T value{};
  size_t written;
  if (get(object, attribute, &value, sizeof value, &written) != CUBLAS_STATUS_SUCCESS) std::abort();
  return value;
}

struct Matrix {
  cudaDataType type;
  std::int64_t rows, cols, row_step, col_step;
  bool valid;

  Matrix(cublasLtMatrixLayout_t layout, cublasOperation_t operation = CUBLAS_OP_N) {
    const auto get = cublasLtMatrixLayoutGetAttribute;
    type = Read<cudaDataType>(get, layout, CUBLASLT_MATRIX_LAYOUT_TYPE);
    rows = Read<std::int64_t>(get, layout, CUBLASLT_MATRIX_LAYOUT_ROWS);
    cols = Read<std::int64_t>(get, layout, CUBLASLT_MATRIX_LAYOUT_COLS);
    row_step = 1;
    col_step = Read<std::int64_t>(get, layout, CUBLASLT_MATRIX_LAYOUT_LD);
    valid = rows > 0 && cols > 0 && col_step >= rows &&
            Read<cublasLtOrder_t>(get, layout, CUBLASLT_MATRIX_LAYOUT_ORDER) == CUBLASLT_ORDER_COL;
    if (operation == CUBLAS_OP_T) std::swap(rows, cols), std::swap(row_step, col_step);
  }

  float Get(const void* data, std::int64_t row, std::int64_t col) const {
    const std::int64_t at = row * row_step + col * col_step;
    if (type == CUDA_R_16F) return static_cast<const __half*>(data)[at];
    if (type == CUDA_R_16BF) return static_cast<const __nv_bfloat16*>(data)[at];
    return static_cast<const float*>(data)[at];
  }

  void Set(void* data, std::int64_t row, std::int64_t col, float value) const {
    const std::int64_t at = row * row_step + col * col_step;
    if (type == CUDA_R_16F) static_cast<__half*>(data)[at] = value;
    if (type == CUDA_R_16BF) static_cast<__nv_bfloat16*>(data)[at] = value;
    if (type == CUDA_R_32F) static_cast<float*>(data)[at] = value;
  }
};

struct Problem {
  Matrix a, b, c, d;
  cublasComputeType_t compute;

  Problem(cublasLtMatmulDesc_t operation, cublasLtMatrixLayout_t a, cublasLtMatrixLayout_t b,
          cublasLtMatrixLayout_t c, cublasLtMatrixLayout_t d)
      : a(a, Read<cublasOperation_t>(cublasLtMatmulDescGetAttribute, operation, CUBLASLT_MATMUL_DESC_TRANSA)),
        b(b, Read<cublasOperation_t>(cublasLtMatmulDescGetAttribute, operation, CUBLASLT_MATMUL_DESC_TRANSB)),
        c(c),
        d(d),
        compute(Read<cublasComputeType_t>(cublasLtMatmulDescGetAttribute, operation,
                                          CUBLASLT_MATMUL_DESC_COMPUTE_TYPE)) {}

  bool Supported() const {
    const bool shapes = a.valid && b.valid && c.valid && d.valid && a.cols == b.rows && a.rows == d.rows &&
                        b.cols == d.cols && c.rows == d.rows && c.cols == d.cols;
    const bool types = a.type == b.type && c.type == d.type && (d.type == a.type || d.type == CUDA_R_32F);
    return shapes && types &&
           (compute == CUBLAS_COMPUTE_32F ||
            (compute == CUBLAS_COMPUTE_32F_FAST_TF32 && a.type == CUDA_R_32F));
  }
};

// The double's algorithms demand all that the preference allows them.
struct Demands {
  std::uint64_t workspace_bytes;
  std::uint32_t alignments[4];
  bool rounds_partial_sums;
};
static_assert(sizeof(Demands) <= sizeof(cublasLtMatmulAlgo_t));

float ToTensorFloat32(float x) {
  std::uint32_t bits;
  std::memcpy(&bits, &x, 4);
  bits &= ~0x1FFFu;
  std::memcpy(&x, &bits, 4);
  return x;
}

bool Aligned(const void* data, std::uint32_t alignment) {
  return data && reinterpret_cast<std::uintptr_t>(data) % alignment == 0;
}

}  // namespace

// A handle is its device's ordinal, plus one.
cublasStatus_t cublasLtCreate(cublasLtHandle_t* handle) {
  int device;
  cudaGetDevice(&device);
  *handle = reinterpret_cast<cublasLtHandle_t>(device + std::intptr_t{1});
  return Fails(__func__) ? CUBLAS_STATUS_NOT_INITIALIZED : CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasLtMatmulAlgoGetHeuristic(cublasLtHandle_t, cublasLtMatmulDesc_t operation,
                                              cublasLtMatrixLayout_t a, cublasLtMatrixLayout_t b,
                                              cublasLtMatrixLayout_t c, cublasLtMatrixLayout_t d,
                                              cublasLtMatmulPreference_t preference, int,
                                              cublasLtMatmulHeuristicResult_t results[], int* found) {
  if (Fails(__func__) || !Problem(operation, a, b, c, d).Supported()) return CUBLAS_STATUS_NOT_SUPPORTED;
  const auto get = cublasLtMatmulPreferenceGetAttribute;
  const auto word = [&](auto attribute) { return Read<std::uint32_t>(get, preference, attribute); };
  const Demands demands{
      Read<std::uint64_t>(get, preference, CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES),
      {word(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES), word(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_B_BYTES),
       word(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_C_BYTES), word(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES)},
      (word(CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK) & ~CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE) != 0};
  results[0] = {};
  std::memcpy(&results[0].algo, &demands, sizeof demands);
  *found = !Fails("finding an algorithm");
  return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasLtMatmul(cublasLtHandle_t handle, cublasLtMatmulDesc_t operation, const void* alpha,
                              const void* a, cublasLtMatrixLayout_t a_layout, const void* b,
                              cublasLtMatrixLayout_t b_layout, const void* beta, const void* c,
                              cublasLtMatrixLayout_t c_layout, void* d, cublasLtMatrixLayout_t d_layout,
                              const cublasLtMatmulAlgo_t* algorithm, void* workspace, size_t workspace_bytes,
                              cudaStream_t stream) {
  const Problem problem(operation, a_layout, b_layout, c_layout, d_layout);
  Demands demands;
  std::memcpy(&demands, algorithm, sizeof demands);
  int device;
  cudaGetDevice(&device);
  const auto& alignments = demands.alignments;
  if (Fails(__func__) || !problem.Supported() || stream != jaxops::test::XlaStream() ||
      reinterpret_cast<std::intptr_t>(handle) != device + 1 || workspace_bytes < demands.workspace_bytes ||
      !Aligned(workspace, 256) || !Aligned(a, alignments[0]) || !Aligned(b, alignments[1]) ||
      !Aligned(c, alignments[2]) || !Aligned(d, alignments[3])) {
    return CUBLAS_STATUS_INVALID_VALUE;
  }
  std::memset(workspace, 0xFF, 256);
  std::memset(static_cast<char*>(workspace) + workspace_bytes - 256, 0xFF, 256);

  const bool tf32 = problem.compute == CUBLAS_COMPUTE_32F_FAST_TF32;
  const float scale = *static_cast<const float*>(alpha), carry = *static_cast<const float*>(beta);
  for (std::int64_t col = 0; col < problem.d.cols; ++col) {
    for (std::int64_t row = 0; row < problem.d.rows; ++row) {
      const float addend = carry == 0 ? 0 : carry * problem.c.Get(c, row, col);
      float sum = 0;
      for (std::int64_t i = 0; i < problem.a.cols; ++i) {
        const float left = problem.a.Get(a, row, i), right = problem.b.Get(b, i, col);
        sum += tf32 ? ToTensorFloat32(left) * ToTensorFloat32(right) : left * right;
        if (demands.rounds_partial_sums) problem.d.Set(d, row, col, sum), sum = problem.d.Get(d, row, col);
      }
      problem.d.Set(d, row, col, scale * sum + addend);
    }
  }
  return CUBLAS_STATUS_SUCCESS;
}
