// Reads a linear layer from a call, for the CPU's handlers and the CUDA one.
#pragma once

#include "cpu/handlers/call.h"
#include "cpu/linear/linear.h"

namespace jaxops {

inline Shape XShape(const Linear& linear) {
  return linear.transpose_x ? Shape{linear.k, linear.m} : Shape{linear.m, linear.k};
}
inline Shape WShape(const Linear& linear) {
  return linear.transpose_w ? Shape{linear.n, linear.k} : Shape{linear.k, linear.n};
}

inline Linear ReadLinear(const Call& call, bool needs_x, bool needs_w) {
  Linear linear;
  linear.m = call.SizeAttribute("m");
  linear.k = call.SizeAttribute("k");
  linear.n = call.SizeAttribute("n");
  linear.transpose_x = call.Attribute<bool>("transpose_x");
  linear.transpose_w = call.Attribute<bool>("transpose_w");
  linear.compute = call.DTypeAttribute("compute_dtype");
  linear.activation = call.ActivationAttribute();
  linear.x = call.Operand("x", XShape(linear), needs_x);
  if (!call.HasOperand("w_scales")) linear.w = call.Operand("w", WShape(linear), needs_w);
  return linear;
}

struct BackwardCall {
  Linear linear;
  Input dout, preactivation;
  LinearGradients gradients;
};

inline BackwardCall ReadBackward(const Call& call) {
  const Linear linear = ReadLinear(call, call.HasResult("dw"), call.HasResult("dx"));
  const Shape out{linear.m, linear.n}, bias{linear.n};
  const LinearGradients gradients{
      call.Result("dx", XShape(linear), kOptional), call.Result("dw", WShape(linear), kOptional),
      call.Result("dbias", bias, kOptional), call.Operand("w_sum", WShape(linear), kOptional),
      call.Operand("bias_sum", bias, kOptional)};
  return {linear, call.Operand("dout", out),
          call.Operand("preactivation", out, linear.activation != Activation::kIdentity), gradients};
}

}  // namespace jaxops
