#include "cpu/gated/gated.h"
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

}  // namespace
}  // namespace jaxops

JAXOPS_HANDLER(jaxops_gated_forward, jaxops::GatedHandler);
JAXOPS_HANDLER(jaxops_gated_backward, jaxops::GatedHandler);
JAXOPS_HANDLER(jaxops_glu_forward, jaxops::GluHandler);
JAXOPS_HANDLER(jaxops_glu_backward, jaxops::GluHandler);
