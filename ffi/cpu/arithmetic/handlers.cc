#include "cpu/arithmetic/arithmetic.h"
#include "cpu/handlers/invoke.h"

namespace jaxops {
namespace {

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
  const Arithmetic op = call.OneOf<Arithmetic>("op", {{"add", Arithmetic::kAdd},
                                                      {"subtract", Arithmetic::kSubtract},
                                                      {"multiply", Arithmetic::kMultiply},
                                                      {"divide", Arithmetic::kDivide}});
  const Shape shape = call.ShapeOf("dout");
  if (shape.empty()) throw std::invalid_argument("dout must have at least one axis; got []");
  const bool multiplies = op == Arithmetic::kMultiply, divides = op == Arithmetic::kDivide;
  ArithmeticBackward(context, op, call.Operand("dout", shape), shape,
                     ReadOperand(call, shape, "x", (multiplies || divides) && call.HasResult("dy")),
                     ReadOperand(call, shape, "y", divides || (multiplies && call.HasResult("dx"))));
}

}  // namespace
}  // namespace jaxops

JAXOPS_HANDLER(jaxops_arithmetic_backward, jaxops::ArithmeticHandler);
