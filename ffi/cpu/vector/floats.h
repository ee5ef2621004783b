// Floats: the unit of elementwise code. It is several registers, since one alone would leave the
// CPU waiting on the long dependency chain of an activation.
#pragma once

#include JAXOPS_ISA_HEADER

namespace jaxops::JAXOPS_ISA {

inline constexpr Index kWidth = kLanes * kParts, kTileCols = kLanes * kTileParts;
static_assert(kMaxWidth % kWidth == 0 && kWidth % kTileCols == 0 && kTileRows <= kMaxTileRows);

using I32 = decltype(F32{} < F32{});

JAXOPS_INLINE Index Least(Index a, Index b) { return a < b ? a : b; }

struct Floats {
  F32 part[kParts];

  Floats() = default;
  JAXOPS_INLINE Floats(float x) { JAXOPS_UNROLL for (int i = 0; i < kParts; ++i) part[i] = Splat(x); }
  // GCC makes the implicit copies in 16-byte pieces, through memory: SiLU took twice as long.
  JAXOPS_INLINE Floats(const Floats& other) { *this = other; }
  JAXOPS_INLINE Floats& operator=(const Floats& other) {
    JAXOPS_UNROLL for (int i = 0; i < kParts; ++i) part[i] = other.part[i];
    return *this;
  }
};

// Applies a function of registers to each part.
template <typename Function, typename... Arguments>
JAXOPS_INLINE Floats Map(Function function, const Arguments&... arguments) {
  Floats result;
  JAXOPS_UNROLL for (int i = 0; i < kParts; ++i) result.part[i] = function(arguments.part[i]...);
  return result;
}

#define JAXOPS_BINARY(name, expression)                                      \
  JAXOPS_INLINE Floats name(const Floats& x, const Floats& y) {              \
    return Map([](F32 a, F32 b) JAXOPS_LAMBDA { return expression; }, x, y); \
  }
JAXOPS_BINARY(operator+, a + b)
JAXOPS_BINARY(operator-, a - b)
JAXOPS_BINARY(operator*, (a * b))
JAXOPS_BINARY(operator/, a / b)
JAXOPS_BINARY(Quotient, a / b)  // For a divisor of 1 or more, which is cheaper on a GPU.
JAXOPS_BINARY(Min, Min(a, b))
JAXOPS_BINARY(Max, Max(a, b))
#undef JAXOPS_BINARY

JAXOPS_INLINE Floats operator-(const Floats& x) {
  return Map([](F32 a) JAXOPS_LAMBDA { return -a; }, x);
}

JAXOPS_INLINE Floats Fma(const Floats& x, const Floats& y, const Floats& z) {
  return Map([](F32 a, F32 b, F32 c) JAXOPS_LAMBDA { return Fma(a, b, c); }, x, y, z);
}

JAXOPS_INLINE Floats Abs(const Floats& x) {
  return Map([](F32 a) JAXOPS_LAMBDA { return (F32)((U32)a & 0x7FFFFFFF); }, x);
}

// test > 0 ? yes : no
JAXOPS_INLINE Floats IfPositive(const Floats& test, const Floats& yes, const Floats& no) {
  return Map([](F32 t, F32 a, F32 b) JAXOPS_LAMBDA { return t > F32{} ? a : b; }, test, yes, no);
}

// The floats whose sign and exponent are the low nine bits of x.
JAXOPS_INLINE Floats LowBitsAsExponent(const Floats& x) {
  return Map([](F32 a) JAXOPS_LAMBDA { return (F32)((U32)a << 23); }, x);
}

JAXOPS_INLINE F32 LoadRegister(const float* p) {
  F32 x;
  __builtin_memcpy(&x, p, sizeof x);
  return x;
}

JAXOPS_INLINE void StoreRegister(float* p, F32 x) {
  // A typed store, unlike memcpy, can't change the pointers and counters that a loop keeps.
  typedef F32 Unaligned __attribute__((aligned(4)));
  *(Unaligned*)p = x;
}

JAXOPS_INLINE Floats Load(const float* p) {
  Floats x;
  JAXOPS_UNROLL for (int i = 0; i < kParts; ++i) x.part[i] = LoadRegister(p + i * kLanes);
  return x;
}

JAXOPS_INLINE void Store(float* p, const Floats& x) {
  JAXOPS_UNROLL for (int i = 0; i < kParts; ++i) StoreRegister(p + i * kLanes, x.part[i]);
}

}  // namespace jaxops::JAXOPS_ISA
