// Each activation and its derivative. jaxops/activations.py has the same formulas and explains them.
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

// Horner's rule, with the constant term first.
template <typename... Rest>
JAXOPS_INLINE Floats Polynomial(const Floats& x, float constant, Rest... rest) {
  if constexpr (sizeof...(rest) == 0) {
    return constant;
  } else {
    return Fma(Polynomial(x, rest...), x, constant);
  }
}

// 2^(x * scale), for a product in [-127.4, 0]. Exactly 1 at 0, and exactly 0 below -126.5.
JAXOPS_INLINE Floats Exp2(const Floats& x, float scale) {
  // Adding this leaves the product's nearest integer, plus the exponent's bias, in the low bits.
  constexpr float kShift = 0x1.8p23f + 127;
  const Floats shifted = Fma(x, scale, kShift);
  const Floats fraction = Fma(x, scale, kShift - shifted);
  const Floats power = LowBitsAsExponent(shifted);
  // A minimax fit on [-1/2, 1/2], to a relative 1e-7.
  return power *
         Polynomial(fraction, 1.0f, 0.693147004f, 0.240222424f, 0.0555073358f, 0.00967151672f, 0.0013264739f);
}

// x * F(x) and its derivative, from tail = F(-|x|) and the derivative at -|x|.
JAXOPS_INLINE Activated FromTail(const Floats& x, const Floats& size, const Floats& tail,
                                 const Floats& slope) {
  return {Max(0.0f, x) - size * tail, IfPositive(x, 1.0f - slope, slope)};
}

struct Logistic {
  Floats head, tail;  // sigmoid(u) and sigmoid(-u)
};

JAXOPS_INLINE Logistic SplitLogistic(const Floats& u) {
  const Floats decay = Exp2(u, -kLog2E), head = Quotient(1.0f, 1.0f + decay);
  return {head, decay * head};
}

// Sizes are clamped to where the exponential is just 0, which gives the limits at infinity.
template <Activation kind>
JAXOPS_INLINE Activated Activate(const Floats& x) {
  if constexpr (kind == Activation::kIdentity) {
    return {x, 1.0f};
  } else if constexpr (kind == Activation::kRelu) {
    const Floats positive = Max(0.0f, x);  // 0 or NaN where x isn't positive, like the slope.
    return {positive, IfPositive(x, 1.0f, positive)};
  } else if constexpr (kind == Activation::kSquaredRelu) {
    const Floats positive = Max(0.0f, x);
    return {positive * positive, positive + positive};
  } else if constexpr (kind == Activation::kSigmoid) {
    const Logistic s = SplitLogistic(Min(88.0f, Abs(x)));
    return {IfPositive(x, s.head, s.tail), s.head * s.tail};
  } else if constexpr (kind == Activation::kSilu) {
    const Floats size = Min(88.0f, Abs(x));
    const Logistic s = SplitLogistic(size);
    return FromTail(x, size, s.tail, s.tail * (1.0f - size * s.head));
  } else if constexpr (kind == Activation::kGelu) {
    const Floats size = Min(13.27f, Abs(x));
    const Floats bell = Exp2(size * size, -0.5f * kLog2E);
    const Floats ratio =
        Quotient(Polynomial(size, 0.5f, 0.349782646f, 0.112521566f, 0.0153830834f),
                 Polynomial(size, 1.0f, 1.49744391f, 0.919893503f, 0.281740516f, 0.0385684147f));
    return FromTail(x, size, bell * ratio, bell * Fma(size, -0.39894228f, ratio));
  } else {
    static_assert(kind == Activation::kGeluTanh);
    constexpr float kLinear = 1.59576912f, kCubic = 0.0713548163f;
    const Floats size = Min(10.025f, Abs(x)), square = size * size;
    const Logistic s = SplitLogistic(size * Fma(square, kCubic, kLinear));
    const Floats growth = size * Fma(square, 3 * kCubic, kLinear);
    return FromTail(x, size, s.tail, s.tail * (1.0f - growth * s.head));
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
  }
}

}  // namespace jaxops::JAXOPS_ISA
