#include "cpu/dropout/dropout.h"
#include "cpu/handlers/invoke.h"

namespace jaxops {
namespace {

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

JAXOPS_HANDLER(jaxops_dropout, jaxops::DropoutHandler);
