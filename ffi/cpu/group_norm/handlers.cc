#include "cpu/group_norm/group_norm.h"
#include "cpu/handlers/invoke.h"

namespace jaxops {
namespace {

GroupNorm Read(const Call& call, const Shape& shape) {
  const Index groups = call.SizeAttribute("groups"), examples = call.SizeAttribute("examples"),
              rows = call.SizeAttribute("rows"), channels = shape.empty() ? 0 : shape.back();
  if (!rows || !channels || !groups || channels % groups ||
      call.Reshaped("x", {examples, rows, channels}) != shape) {
    throw std::invalid_argument("x must be [examples, rows, channels], with rows and whole groups; got " +
                                Describe(shape));
  }
  return {examples,
          rows,
          channels,
          groups,
          call.Operand("x", shape),
          call.Operand("residual", shape, kOptional),
          call.Float32Operand("scale", {channels}, kOptional),
          call.Float32Operand("bias", {channels}, kOptional),
          call.Attribute<float>("epsilon"),
          call.ActivationAttribute()};
}

void Forward(const Context& context, const Call& call) {
  const Shape shape = call.ShapeOf("x");
  const GroupNorm norm = Read(call, shape);
  const auto statistic = [&](const char* name) {
    return call.Float32Result(name, {norm.examples, norm.groups});
  };
  GroupNormForward(context, norm, call.Result("out", shape, kOptional),
                   {statistic("mean"), statistic("remainder"), statistic("variance")});
}

void Backward(const Context& context, const Call& call) {
  const Shape shape = call.ShapeOf("x");
  const GroupNorm norm = Read(call, shape);
  const auto statistic = [&](const char* name, bool required = true) {
    return call.Float32Operand(name, {norm.examples, norm.groups}, required);
  };
  GroupNormBackward(
      context, norm, {statistic("mean"), statistic("remainder"), statistic("variance")},
      {call.Operand("dout", shape), call.Operand("out", shape, kOptional), statistic("dmean", kOptional),
       statistic("dvariance", kOptional), call.Result("dx", shape, kOptional),
       call.Result("dresidual", shape, kOptional), call.Float32Result("dscale", {norm.channels}, kOptional),
       call.Float32Result("dbias", {norm.channels}, kOptional)});
}

}  // namespace
}  // namespace jaxops

JAXOPS_HANDLER(jaxops_group_norm_forward, jaxops::Forward);
JAXOPS_HANDLER(jaxops_group_norm_backward, jaxops::Backward);
