#include "cpu/elementwise.h"

#include "cpu/arithmetic.h"
#include "cpu/handlers/invoke.h"

namespace jaxops {
namespace {

void GatedHandler(const Context& context, const Call& call) {
  const Index size = call.SizeAttribute("size");
  const bool forward = call.HasResult("out");
  const Gated arrays{call.ActivationAttribute(),
                     call.Operand("gate", {size}),
                     call.Operand("up", {size}, forward || call.HasResult("dgate")),
                     call.Operand("dout", {size}, !forward),
                     call.Result("out", {size}, kOptional),
                     call.Result("dgate", {size}, kOptional),
                     call.Result("dup", {size}, kOptional)};
  RunGated(context, arrays, size);
}

void GluHandler(const Context& context, const Call& call) {
  const Index rows = call.SizeAttribute("rows"), cols = call.SizeAttribute("cols");
  const Shape whole{rows, 2, cols}, half{rows, cols};
  const bool forward = call.HasResult("out");
  RunGlu(context, {call.ActivationAttribute(), rows, cols, call.Operand("x", whole),
                   call.Operand("dout", half, !forward), call.Result("out", half, kOptional),
                   call.Result("dx", whole, !forward)});
}

BroadcastOperand ReadOperand(const Call& call, const Shape& result, const std::string& name, bool needed) {
  const std::string gradient = "d" + name;
  if (!needed && !call.HasResult(gradient)) return {Shape(result.size(), 1), {}, {}};
  const Shape shape = call.ShapeOf(needed ? name : gradient);
  bool broadcasts = shape.size() == result.size();
  for (std::size_t axis = 0; broadcasts && axis < shape.size(); ++axis) {
    broadcasts = shape[axis] == 1 || shape[axis] == result[axis];
  }
  if (!broadcasts) {
    throw std::invalid_argument(name + " must broadcast to " + Describe(result) + " at that rank; got " +
                                Describe(shape));
  }
  return {shape, call.Operand(name, shape, needed), call.Result(gradient, shape, kOptional)};
}

void ArithmeticHandler(const Context& context, const Call& call) {
  const Arithmetic op = call.ArithmeticAttribute();
  const Shape shape = call.ShapeOf("dout");
  if (shape.empty()) throw std::invalid_argument("dout must have at least one axis; got []");
  const bool multiplies = op == Arithmetic::kMultiply, divides = op == Arithmetic::kDivide;
  ArithmeticBackward(context, op, call.Operand("dout", shape), shape,
                     ReadOperand(call, shape, "x", (multiplies || divides) && call.HasResult("dy")),
                     ReadOperand(call, shape, "y", divides || (multiplies && call.HasResult("dx"))));
}

void DropoutHandler(const Context& context, const Call& call) {
  const Shape shape = call.ShapeOf("x");
  if (shape.size() != 3)
    throw std::invalid_argument("x must be [examples, rows, cols]; got " + Describe(shape));
  RunDropout(context,
             {shape[0], shape[1], shape[2], call.Operand("x", shape), call.Result("out", shape),
              call.Words("settings", {shape[0], kDropoutSettings}),
              call.Words("row_numbers", {shape[0], shape[1]}), call.Attribute<bool>("broadcast_columns")});
}

}  // namespace
}  // namespace jaxops

JAXOPS_HANDLER(jaxops_gated_forward, jaxops::GatedHandler);
JAXOPS_HANDLER(jaxops_gated_backward, jaxops::GatedHandler);
JAXOPS_HANDLER(jaxops_glu_forward, jaxops::GluHandler);
JAXOPS_HANDLER(jaxops_glu_backward, jaxops::GluHandler);
JAXOPS_HANDLER(jaxops_arithmetic_backward, jaxops::ArithmeticHandler);
JAXOPS_HANDLER(jaxops_dropout, jaxops::DropoutHandler);
