#include "cpu/conv/conv.h"
#include "cpu/handlers/invoke.h"

namespace jaxops {
namespace {

struct ConvCall {
  Conv conv;
  Shape x, w, out;
};

// "windows" has a Window's seven numbers for each of three spatial axes.
ConvCall Read(const Call& call) {
  constexpr Index kLargest = INT32_MAX;
  const auto numbers = call.Attribute<ffi::Span<const Index>>("windows");
  if (numbers.size() != 7 * (kImageAxes - 1)) {
    throw std::invalid_argument("windows must have 21 numbers; got " + std::to_string(numbers.size()));
  }
  Conv conv{{},
            call.SizeAttribute("groups"),
            call.SizeAttribute("inputs"),
            call.SizeAttribute("outputs"),
            call.DTypeAttribute("compute_dtype")};
  conv.windows[0].inputs = conv.windows[0].outputs = call.SizeAttribute("batch");
  for (int axis = 1; axis < kImageAxes; ++axis) {
    const Index* own = numbers.begin() + 7 * (axis - 1);
    conv.windows[axis] = {own[0], own[1], own[2], own[3], own[4], own[5], own[6]};
    for (int i = 0; i < 7; ++i) {
      if (own[i] > kLargest || own[i] < (i == 4 ? -kLargest : 1)) {
        throw std::invalid_argument("a window must have positive sizes under 2**31; got " +
                                    Describe({own, own + 7}));
      }
    }
  }
  if (!conv.groups || !conv.inputs || !conv.outputs) throw std::invalid_argument("it must have channels");
  ConvCall read{conv,
                {},
                {conv.windows[1].taps, conv.windows[2].taps, conv.windows[3].taps, conv.inputs,
                 conv.groups * conv.outputs},
                {}};
  for (const Window& window : conv.windows)
    read.x.push_back(window.inputs), read.out.push_back(window.outputs);
  read.x.push_back(conv.groups * conv.inputs), read.out.push_back(conv.groups * conv.outputs);
  return read;
}

void Forward(const Context& context, const Call& call) {
  const auto [conv, x, w, out] = Read(call);
  const bool saves_slope = call.HasResult("slope");
  const Sink sink{call.Result("out", out),
                  out.back(),
                  call.Operand("bias", {out.back()}, kOptional),
                  {},
                  call.ActivationAttribute(),
                  call.Result(saves_slope ? "slope" : "preactivation", out, kOptional),
                  saves_slope};
  ConvForward(context, conv, call.Operand("x", x), call.Operand("w", w), sink);
}

void Backward(const Context& context, const Call& call) {
  const auto [conv, x, w, out] = Read(call);
  const Input dz = call.Operand("dout", out);
  if (call.HasResult("dx")) ConvInputGradient(context, conv, dz, call.Operand("w", w), call.Result("dx", x));
  if (call.HasResult("dw")) ConvKernelGradient(context, conv, call.Operand("x", x), dz, call.Result("dw", w));
}

}  // namespace
}  // namespace jaxops

JAXOPS_HANDLER(jaxops_conv_forward, jaxops::Forward);
JAXOPS_HANDLER(jaxops_conv_backward, jaxops::Backward);
