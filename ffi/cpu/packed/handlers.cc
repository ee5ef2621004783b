#include "cpu/handlers/invoke.h"
#include "cpu/packed/read_call.h"

namespace jaxops {
namespace {

void Unpack(const Context& context, const Call& call) {
  const Shape shape = call.ShapeOf("out");
  if (shape.size() != 3) throw std::invalid_argument("out must have three axes; got " + Describe(shape));
  const Output out = call.Result("out", shape);
  const auto packed = ReadPacked(call, shape, out.dtype);
  if (!packed) throw std::invalid_argument("buffer w_scales is missing");
  packed->Unpack(context, shape[0], out);
}

}  // namespace
}  // namespace jaxops

JAXOPS_HANDLER(jaxops_unpack, jaxops::Unpack);
