// The linear backward, as one custom call. It only enqueues work on XLA's stream.
#include <memory>

#include "cpu/linear/read_call.h"
#include "cuda/epilogue.h"
#include "cuda/matmul.h"

namespace jaxops::gpu {
namespace {

void Require(bool condition, const char* message) {
  if (!condition) throw std::invalid_argument(message);
}

Stream WithWorkspace(cudaStream_t stream, const Call& call) {
  const Shape shape = call.ShapeOf("workspace");
  if (shape.size() != 1) throw std::invalid_argument("workspace must have one axis; got " + Describe(shape));
  const Output workspace = call.Result("workspace", shape);
  // The same size at any address, since plans and the order of sums depend on it.
  std::size_t room = Bytes(workspace.dtype, shape[0]);
  const Index bytes = static_cast<Index>(room) - kFullAlignment;
  if (bytes <= 0)
    throw std::invalid_argument("workspace must have over 256 bytes; got " + std::to_string(room));
  void* data = workspace.data;
  return {stream, std::align(kFullAlignment, bytes, data, room), bytes};
}

// jaxops/ops/linear/cuda.py casts whatever cuBLASLt can't read or write.
void CheckDTypes(const Call& call, const BackwardCall& backward, DType dz) {
  const Linear& linear = backward.linear;
  const LinearGradients& gradients = backward.gradients;
  const auto writable = [&](DType dtype) { return dtype == linear.compute || dtype == DType::kF32; };
  if (call.HasResult("dx") || call.HasResult("dw")) {
    Require(call.HasResult("dz") || linear.activation == Activation::kIdentity,
            "an activation needs the result dz");
    Require(dz == linear.compute, "dz, or without it dout, must have the compute dtype");
  }
  if (call.HasResult("dx")) {
    Require(linear.w.dtype == linear.compute, "w must have the compute dtype");
    Require(writable(gradients.x.dtype), "dx must have the compute dtype or float32");
  }
  if (call.HasResult("dw")) {
    Require(linear.x.dtype == linear.compute, "x must have the compute dtype");
    Require(writable(gradients.w.dtype), "dw must have the compute dtype or float32");
    Require(!call.HasOperand("w_sum") || gradients.w_sum.dtype == gradients.w.dtype,
            "w_sum must have dw's dtype");
  }
}

void Backward(const Stream& stream, const Call& call) {
  const BackwardCall backward = ReadBackward(call);
  const auto& [linear, dout, preactivation, gradients] = backward;
  const Index m = linear.m, k = linear.k, n = linear.n;
  const Output written = call.Result("dz", {m, n}, kOptional);
  const Input dz = call.HasResult("dz") ? Input{written.data, written.dtype} : dout;
  const bool tf32 = call.Attribute<bool>("tf32") && linear.compute == DType::kF32;
  CheckDTypes(call, backward, dz.dtype);

  Enqueue(stream, Epilogue{m, n, linear.activation, dout, preactivation, written, gradients.bias,
                           gradients.bias_sum});
  if (call.HasResult("dx")) {
    const Matmul dx{m, k, n, {dz, false}, {linear.w, !linear.transpose_w}, gradients.x, {}, tf32};
    Enqueue(stream, linear.transpose_x ? Transposed(dx) : dx);
  }
  if (call.HasResult("dw")) {
    const Matmul dw{k,   n, m, {linear.x, !linear.transpose_x}, {dz, false}, gradients.w, gradients.w_sum,
                    tf32};
    Enqueue(stream, linear.transpose_w ? Transposed(dw) : dw);
  }
}

ffi::Error Invoke(const char* name, void (*handler)(const Stream&, const Call&), cudaStream_t stream,
                  ffi::RemainingArgs operands, ffi::RemainingRets results,
                  ffi::Dictionary attributes) noexcept {
  return Guarded(name, [&] {
    const Call call(operands, results, attributes);
    handler(WithWorkspace(stream, call), call);
  });
}

}  // namespace
}  // namespace jaxops::gpu

// Each is 1000 * major + 10 * minor. The driver's is the newest CUDA that it supports, or 0 with no driver.
JAXOPS_EXPORT int jaxops_cuda_toolkit_version() { return CUDART_VERSION; }
JAXOPS_EXPORT int jaxops_cuda_driver_version() {
  int version = 0;
  return cudaDriverGetVersion(&version) == cudaSuccess ? version : 0;
}

JAXOPS_BIND(jaxops_cuda_linear_backward, jaxops::gpu::Invoke, xla::ffi::PlatformStream<cudaStream_t>,
            jaxops::gpu::Backward);
