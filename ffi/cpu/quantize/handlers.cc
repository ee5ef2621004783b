#include "cpu/handlers/invoke.h"
#include "cpu/product/product.h"
#include "cpu/quantize/quantize.h"

namespace jaxops {
namespace {

void ToLevels(const Context& context, const Call& call) {
  const Index lines = call.SizeAttribute("lines"), depth = call.SizeAttribute("depth");
  const bool depth_major = call.Attribute<bool>("depth_major");
  const Shape shape = depth_major ? Shape{depth, lines} : Shape{lines, depth};
  const Source from{
      call.Operand("x", shape), shape[1], call.DTypeAttribute("compute_dtype"), Activation::kIdentity, {}};
  Quantize(context, from, lines, depth, depth_major, call.ResultLevels("levels", {lines, PaddedDepth(depth)}),
           call.Float32Result("scales", {lines}));
}

// out = activation(left @ right.T + bias + addend)
void MultiplyLevels(const Context& context, const Call& call) {
  const Index m = call.SizeAttribute("m"), k = call.SizeAttribute("k"), n = call.SizeAttribute("n");
  const auto operand = [&](const std::string& name, Index lines) {
    Operand read;
    read.source.values = {call.Levels(name, {lines, k}), DType::kI8};
    read.source.stride = k;
    read.scales = call.Float32Operand(name + "_scales", {lines});
    return read;
  };
  const bool saves_slope = call.HasResult("slope");
  const Sink sink{call.Result("out", {m, n}),
                  n,
                  call.Operand("bias", {n}, kOptional),
                  call.Operand("addend", {m, n}, kOptional),
                  call.ActivationAttribute(),
                  call.Result(saves_slope ? "slope" : "preactivation", {m, n}, kOptional),
                  saves_slope};
  Multiply(context, {{m, n, k, operand("left", m), operand("right", n), sink, DType::kI8}});
}

}  // namespace
}  // namespace jaxops

JAXOPS_HANDLER(jaxops_quantize, jaxops::ToLevels);
JAXOPS_HANDLER(jaxops_multiply_levels, jaxops::MultiplyLevels);
