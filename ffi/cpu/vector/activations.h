// Each activation and its derivative, as in jaxops/ops/activations/formulas.py, which explains the tails.
// The CUDA kernel shares these, so they may use only what cuda/floats.h has too.
#pragma once

#ifdef JAXOPS_CUDA
#include "cuda/floats.h"
#else
#include "cpu/vector/floats.h"
#endif

namespace jaxops::JAXOPS_ISA {

// The compiler drops whichever of the two a kernel doesn't use.
struct Activated {
  Floats value, slope;
};

inline constexpr float kLog2E = 1.44269504f;

// jaxops/ops/activations/saved.py explains how a slope is saved.
inline constexpr float kSlopeScale = 16, kDistanceScale = 256, kGap = 14, kDivide = 13;

JAXOPS_INLINE Floats SavedSlope(const Floats& slope) {
  const Floats distance = slope - 1.0f;
  return IfPositive(slope - 0.75f, Fma(distance, kDistanceScale, IfPositive(distance, kGap, -kGap)),
                    slope * kSlopeScale);
}

JAXOPS_INLINE Floats SlopeFrom(const Floats& saved) {
  const Floats near_one = Fma(saved - IfPositive(saved, kGap, -kGap), 1 / kDistanceScale, 1.0f);
  return IfPositive(Abs(saved) - kDivide, near_one, saved * (1 / kSlopeScale));
}

// Horner's rule, with the constant term first.
template <typename... Rest>
JAXOPS_INLINE Floats Polynomial(const Floats& x, float constant, Rest... rest) {
  if constexpr (sizeof...(rest) == 0) {
    return constant;
  } else {
    return Fma(Polynomial(x, rest...), x, constant);
  }
}

// 2^(x * scale) + addend, for a product in [-127.4, 128.4]. The power is exactly 1 at 0, exactly 0 below
// -126.5 and infinite above 127.5.
template <int addend = 0>
JAXOPS_INLINE Floats Exp2(const Floats& x, float scale) {
  // Adding this leaves the product's nearest integer, plus the exponent's bias, in the low bits.
  constexpr float kShift = 0x1.8p23f + 127;
  const Floats shifted = Fma(x, scale, kShift);
  const Floats fraction = Fma(x, scale, kShift - shifted);
  const Floats power = LowBitsAsExponent(shifted);
  // A minimax fit on [-1/2, 1/2], to a relative 1e-7.
  const Floats rest =
      Polynomial(fraction, 1.0f, 0.693147004f, 0.240222424f, 0.0555073358f, 0.00967151672f, 0.0013264739f);
  return addend ? Fma(power, rest, addend) : power * rest;
}

// x * sigmoid(u) and its derivative, where growth = x * du/dx. The sigmoid is accurate in its lower tail,
// and what 1 - sigmoid loses in the upper one is added to 1. That takes fewer steps than going by |x|.
JAXOPS_INLINE Activated TimesSigmoid(const Floats& x, const Floats& u, const Floats& growth) {
  const Floats sigmoid = Quotient(1.0f, Exp2<1>(u, -kLog2E));
  return {x * sigmoid, Fma(growth, Fma(-sigmoid, sigmoid, sigmoid), sigmoid)};
}

// Arguments are clamped to where the exponential is just 0 or infinite, which gives the limits at infinity.
template <Activation kind>
JAXOPS_INLINE Activated Activate(const Floats& x) {
  if constexpr (kind == Activation::kIdentity) {
    return {x, 1.0f};
  } else if constexpr (kind == Activation::kSaved) {
    return {x, SlopeFrom(x)};
  } else if constexpr (kind == Activation::kRelu) {
    const Floats positive = Max(0.0f, x);  // 0 or NaN where x isn't positive, like the slope.
    return {positive, IfPositive(x, 1.0f, positive)};
  } else if constexpr (kind == Activation::kSquaredRelu) {
    const Floats positive = Max(0.0f, x);
    return {positive * positive, positive + positive};
  } else if constexpr (kind == Activation::kSigmoid) {
    const Floats decay = Exp2(Min(88.0f, Abs(x)), -kLog2E);
    const Floats head = Quotient(1.0f, 1.0f + decay), tail = decay * head;
    return {IfPositive(x, head, tail), head * tail};
  } else if constexpr (kind == Activation::kSilu) {
    const Floats floored = Max(-88.5f, x), u = Min(88.0f, floored);
    return TimesSigmoid(floored, u, u);
  } else if constexpr (kind == Activation::kGelu) {
    const Floats size = Min(13.27f, Abs(x));
    const Floats bell = Exp2(size * size, -0.5f * kLog2E);
    const Floats ratio =
        Quotient(Polynomial(size, 0.5f, 0.349782646f, 0.112521566f, 0.0153830834f),
                 Polynomial(size, 1.0f, 1.49744391f, 0.919893503f, 0.281740516f, 0.0385684147f));
    const Floats slope = bell * Fma(size, -0.39894228f, ratio);  // At -|x|.
    return {Fma(-size, bell * ratio, Max(0.0f, x)), IfPositive(x, 1.0f - slope, slope)};
  } else {
    static_assert(kind == Activation::kGeluTanh);
    constexpr float kLinear = 1.59576912f, kCubic = 0.0713548163f;
    const Floats floored = Max(-10.05f, x), clamped = Min(10.025f, floored), square = clamped * clamped;
    return TimesSigmoid(floored, clamped * Fma(square, kCubic, kLinear),
                        clamped * Fma(square, 3 * kCubic, kLinear));
  }
}

template <Activation activation>
struct Kind {
  static constexpr Activation value = activation;
};

// Calls body(Kind<activation>{}), which turns the run-time value into a template argument.
template <typename Body>
inline __attribute__((always_inline)) void WithActivation(Activation activation, Body body) {
  switch (activation) {
    case Activation::kIdentity: return body(Kind<Activation::kIdentity>{});
    case Activation::kRelu: return body(Kind<Activation::kRelu>{});
    case Activation::kSquaredRelu: return body(Kind<Activation::kSquaredRelu>{});
    case Activation::kSigmoid: return body(Kind<Activation::kSigmoid>{});
    case Activation::kSilu: return body(Kind<Activation::kSilu>{});
    case Activation::kGelu: return body(Kind<Activation::kGelu>{});
    case Activation::kGeluTanh: return body(Kind<Activation::kGeluTanh>{});
    case Activation::kSaved: return body(Kind<Activation::kSaved>{});
  }
}

}  // namespace jaxops::JAXOPS_ISA
