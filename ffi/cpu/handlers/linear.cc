#include "cpu/linear.h"

#include "cpu/epilogue.h"
#include "cpu/handlers/call.h"

namespace jaxops {
namespace {

Shape XShape(const Linear& linear) {
  return linear.transpose_x ? Shape{linear.k, linear.m} : Shape{linear.m, linear.k};
}
Shape WShape(const Linear& linear) {
  return linear.transpose_w ? Shape{linear.n, linear.k} : Shape{linear.k, linear.n};
}

Linear ReadLinear(const Call& call, bool needs_x, bool needs_w) {
  Linear linear;
  linear.m = call.SizeAttribute("m");
  linear.k = call.SizeAttribute("k");
  linear.n = call.SizeAttribute("n");
  linear.transpose_x = call.Attribute<bool>("transpose_x");
  linear.transpose_w = call.Attribute<bool>("transpose_w");
  linear.compute = call.DTypeAttribute("compute_dtype");
  linear.activation = call.ActivationAttribute();
  linear.x = call.Operand("x", XShape(linear), needs_x);
  linear.w = call.Operand("w", WShape(linear), needs_w);
  return linear;
}

void Forward(const Context& context, const Call& call) {
  const Linear linear = ReadLinear(call, true, true);
  const Shape out{linear.m, linear.n};
  LinearForward(context, linear, call.Operand("bias", {linear.n}, kOptional), call.Result("out", out),
                call.Result("preactivation", out, kOptional));
}

void Backward(const Context& context, const Call& call) {
  const Linear linear = ReadLinear(call, call.HasResult("dw"), call.HasResult("dx"));
  const Shape out{linear.m, linear.n}, bias{linear.n};
  const LinearGradients gradients{
      call.Result("dx", XShape(linear), kOptional), call.Result("dw", WShape(linear), kOptional),
      call.Result("dbias", bias, kOptional), call.Operand("w_sum", WShape(linear), kOptional),
      call.Operand("bias_sum", bias, kOptional)};
  LinearBackward(context, linear, call.Operand("dout", out),
                 call.Operand("preactivation", out, linear.activation != Activation::kIdentity), gradients);
}

void ForwardEpilogue(const Context& context, const Call& call) {
  const Index m = call.SizeAttribute("m"), n = call.SizeAttribute("n");
  const Source product{call.Operand("product", {m, n}), n, DType::kF32, Activation::kIdentity, {}};
  const Sink out{call.Result("out", {m, n}),           n,
                 call.Operand("bias", {n}, kOptional), {},
                 call.ActivationAttribute(),           call.Result("preactivation", {m, n}, kOptional)};
  Epilogue(context, m, n, product, out, {});
}

void BackwardEpilogue(const Context& context, const Call& call) {
  const Index m = call.SizeAttribute("m"), n = call.SizeAttribute("n");
  const Activation activation = call.ActivationAttribute();
  const Source gradient{call.Operand("dout", {m, n}), n, DType::kF32, activation,
                        call.Operand("preactivation", {m, n}, activation != Activation::kIdentity)};
  Sink dz, dbias;
  dz.result = call.Result("dz", {m, n}, kOptional);
  dz.stride = n;
  dbias.result = call.Result("dbias", {n}, kOptional);
  dbias.addend = call.Operand("bias_sum", {n}, kOptional);
  Epilogue(context, m, n, gradient, dz, dbias);
}

}  // namespace
}  // namespace jaxops

JAXOPS_HANDLER(jaxops_linear_forward, jaxops::Forward);
JAXOPS_HANDLER(jaxops_linear_backward, jaxops::Backward);
JAXOPS_HANDLER(jaxops_linear_forward_epilogue, jaxops::ForwardEpilogue);
JAXOPS_HANDLER(jaxops_linear_backward_epilogue, jaxops::BackwardEpilogue);
