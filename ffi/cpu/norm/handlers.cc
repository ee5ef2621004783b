#include "cpu/handlers/invoke.h"
#include "cpu/norm/norm.h"

namespace jaxops {
namespace {

NormRows ReadRows(const Call& call, bool centres) {
  const Shape shape = call.ShapeOf("x");
  if (shape.size() != 2) throw std::invalid_argument("x must have two axes; got " + Describe(shape));
  return {centres, shape[0], shape[1], call.Operand("x", shape), call.Operand("residual", shape, kOptional)};
}

Gain ReadGain(const Call& call, Index cols) {
  return {call.Operand("scale", {cols}, kOptional), call.Attribute<float>("scale_offset")};
}

template <bool centres>
void ForwardHandler(const Context& context, const Call& call) {
  const NormRows input = ReadRows(call, centres);
  const Shape shape{input.rows, input.cols};
  const auto per_row = [&](const char* name) { return call.Float32Result(name, {input.rows}, kOptional); };
  const float* traced_epsilon = call.Float32Operand("epsilon", {1}, kOptional);
  RunNormForward(context,
                 {input, traced_epsilon ? *traced_epsilon : call.Attribute<float>("epsilon"),
                  call.Result("out", shape, kOptional), call.Result("sum", shape, kOptional), per_row("mean"),
                  per_row("rstd")},
                 ReadGain(call, input.cols), call.Operand("bias", {input.cols}, kOptional));
}

template <bool centres>
void BackwardHandler(const Context& context, const Call& call) {
  const NormRows input = ReadRows(call, centres);
  const Shape shape{input.rows, input.cols};
  const auto per_row = [&](const char* name, bool required) {
    return call.Float32Operand(name, {input.rows}, required);
  };
  RunNormBackward(context,
                  {input, call.Operand("dout", shape), call.Operand("dsum", shape, kOptional),
                   per_row("mean", centres), per_row("rstd", true), call.Result("dx", shape, kOptional),
                   call.Result("dresidual", shape, kOptional)},
                  ReadGain(call, input.cols), call.Result("dscale", {input.cols}, kOptional),
                  call.Result("dbias", {input.cols}, kOptional));
}

}  // namespace
}  // namespace jaxops

JAXOPS_HANDLER(jaxops_rms_norm_forward, jaxops::ForwardHandler<false>);
JAXOPS_HANDLER(jaxops_rms_norm_backward, jaxops::BackwardHandler<false>);
JAXOPS_HANDLER(jaxops_layer_norm_forward, jaxops::ForwardHandler<true>);
JAXOPS_HANDLER(jaxops_layer_norm_backward, jaxops::BackwardHandler<true>);
