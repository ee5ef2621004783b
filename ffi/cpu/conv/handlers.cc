#include "cpu/conv/conv.h"
#include "cpu/handlers/invoke.h"

namespace jaxops {
namespace {

struct ConvCall {
  Conv conv;
  Shape x, w, out;
};

// "windows" has a Window's seven numbers for each of three spatial axes.
Windows ReadWindows(const Call& call) {
  constexpr Index kLargest = INT32_MAX;
  const auto numbers = call.Attribute<ffi::Span<const Index>>("windows");
  if (numbers.size() != 7 * (kImageAxes - 1)) {
    throw std::invalid_argument("windows must have 21 numbers; got " + std::to_string(numbers.size()));
  }
  Windows windows;
  windows[0].inputs = windows[0].outputs = call.SizeAttribute("batch");
  for (int axis = 1; axis < kImageAxes; ++axis) {
    const Index* own = numbers.begin() + 7 * (axis - 1);
    windows[axis] = {own[0], own[1], own[2], own[3], own[4], own[5], own[6]};
    for (int i = 0; i < 7; ++i) {
      if (own[i] > kLargest || own[i] < (i == 4 ? -kLargest : 1)) {
        throw std::invalid_argument("a window must have positive sizes under 2**31; got " +
                                    Describe({own, own + 7}));
      }
    }
  }
  return windows;
}

ConvCall Read(const Call& call) {
  const Conv conv{ReadWindows(call), call.SizeAttribute("groups"), call.SizeAttribute("inputs"),
                  call.SizeAttribute("outputs"), call.DTypeAttribute("compute_dtype")};
  if (!conv.groups || !conv.inputs || !conv.outputs) throw std::invalid_argument("it must have channels");
  ConvCall read{conv,
                {},
                {conv.windows[1].taps, conv.windows[2].taps, conv.windows[3].taps, conv.inputs,
                 conv.groups * conv.outputs},
                {}};
  for (const Window& window : conv.windows)
    read.x.push_back(window.inputs), read.out.push_back(window.outputs);
  read.x.push_back(conv.groups * conv.inputs), read.out.push_back(conv.groups * conv.outputs);
  for (const char* name : {"x", "dx"}) read.x = call.Reshaped(name, read.x);
  for (const char* name : {"w", "dw"}) read.w = call.Reshaped(name, read.w);
  for (const char* name : {"out", "dout"}) read.out = call.Reshaped(name, read.out);
  return read;
}

void Forward(const Context& context, const Call& call) {
  const auto [conv, x, w, out] = Read(call);
  const bool saves_slope = call.HasResult("slope");
  const Sink sink{call.Result("out", out),
                  conv.groups * conv.outputs,
                  call.Operand("bias", {conv.groups * conv.outputs}, kOptional),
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

void PoolBackward(const Context& context, const Call& call) {
  const Windows windows = ReadWindows(call);
  const Index channels = call.SizeAttribute("channels");
  Shape x{channels}, out{channels};
  for (const Window& window : windows) x.push_back(window.inputs), out.push_back(window.outputs);
  x = call.Reshaped("x", x);
  MaxPoolGradient(context, windows, channels, call.Float32Operand("x", x),
                  call.Float32Operand("dout", call.Reshaped("dout", out)), call.Float32Result("dx", x));
}

}  // namespace
}  // namespace jaxops

JAXOPS_HANDLER(jaxops_conv_forward, jaxops::Forward);
JAXOPS_HANDLER(jaxops_conv_backward, jaxops::Backward);
JAXOPS_HANDLER(jaxops_max_pool_backward, jaxops::PoolBackward);
