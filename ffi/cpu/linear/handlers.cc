#include "cpu/handlers/invoke.h"
#include "cpu/linear/epilogue.h"
#include "cpu/linear/grouped.h"
#include "cpu/linear/linear.h"
#include "cpu/linear/read_call.h"
#include "cpu/packed/read_call.h"

namespace jaxops {
namespace {

// The forward gives at most one of the two.
Output Saved(const Call& call, const Shape& shape) {
  return call.Result(call.HasResult("slope") ? "slope" : "preactivation", shape, kOptional);
}

void Forward(const Context& context, const Call& call) {
  Linear linear = ReadLinear(call, true, true);
  const auto packed = ReadPacked(call, WShape(linear), linear.compute);
  linear.w_maker = OrNull(packed);
  const Shape out{linear.m, linear.n};
  LinearForward(context, linear, call.Operand("bias", {linear.n}, kOptional), call.Result("out", out),
                Saved(call, out), call.HasResult("slope"));
}

void Backward(const Context& context, const Call& call) {
  auto [linear, dout, preactivation, gradients] = ReadBackward(call);
  const auto packed = ReadPacked(call, WShape(linear), linear.compute);
  linear.w_maker = OrNull(packed);
  LinearBackward(context, linear, dout, preactivation, gradients);
}

void ForwardEpilogue(const Context& context, const Call& call) {
  const Index m = call.SizeAttribute("m"), n = call.SizeAttribute("n");
  const Source product{call.Operand("product", {m, n}), n, DType::kF32, Activation::kIdentity, {}};
  const Sink out{call.Result("out", {m, n}),
                 n,
                 call.Operand("bias", {n}, kOptional),
                 {},
                 call.ActivationAttribute(),
                 Saved(call, {m, n}),
                 call.HasResult("slope")};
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

Shape WeightsShape(const Groups& groups) {
  const Shape matrix = WShape(groups.linear);
  return {groups.count, matrix[0], matrix[1]};
}

// `packed` receives the weights if they are quantised.
Groups ReadGroups(const Call& call, bool needs_x, bool needs_w, std::optional<PackedStack>& packed) {
  Groups groups;
  Linear& linear = groups.linear;
  linear.m = call.SizeAttribute("m");
  linear.k = call.SizeAttribute("k");
  linear.n = call.SizeAttribute("n");
  linear.transpose_w = call.Attribute<bool>("transpose_w");
  linear.compute = call.DTypeAttribute("compute_dtype");
  groups.count = call.SizeAttribute("groups");
  linear.x = call.Operand("x", XShape(linear), needs_x);
  packed = ReadPacked(call, WeightsShape(groups), linear.compute);
  linear.w_maker = OrNull(packed);
  if (!packed) linear.w = call.Operand("w", WeightsShape(groups), needs_w);
  groups.starts = call.Words("starts", {groups.count});
  groups.ends = call.Words("ends", {groups.count});
  return groups;
}

void ForwardOfGroups(const Context& context, const Call& call) {
  std::optional<PackedStack> packed;
  const Groups groups = ReadGroups(call, true, true, packed);
  GroupedForward(context, groups, call.Result("out", {groups.linear.m, groups.linear.n}));
}

void BackwardOfGroups(const Context& context, const Call& call) {
  std::optional<PackedStack> packed;
  const Groups groups = ReadGroups(call, call.HasResult("dw"), call.HasResult("dx"), packed);
  const Linear& linear = groups.linear;
  GroupedBackward(context, groups, call.Operand("dout", {linear.m, linear.n}),
                  call.Result("dx", XShape(linear), kOptional),
                  call.Result("dw", WeightsShape(groups), kOptional));
}

}  // namespace
}  // namespace jaxops

JAXOPS_HANDLER(jaxops_linear_forward, jaxops::Forward);
JAXOPS_HANDLER(jaxops_linear_backward, jaxops::Backward);
JAXOPS_HANDLER(jaxops_linear_forward_epilogue, jaxops::ForwardEpilogue);
JAXOPS_HANDLER(jaxops_linear_backward_epilogue, jaxops::BackwardEpilogue);
JAXOPS_HANDLER(jaxops_grouped_forward, jaxops::ForwardOfGroups);
JAXOPS_HANDLER(jaxops_grouped_backward, jaxops::BackwardOfGroups);
