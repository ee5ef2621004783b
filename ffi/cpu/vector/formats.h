// Loading and storing Floats in any of the three dtypes. The dtype is a run-time value: its branch
// is always predicted, and every mix of dtypes gets the vector path.
#pragma once

#include "cpu/vector/floats.h"

namespace jaxops::JAXOPS_ISA {

JAXOPS_INLINE Index ItemSize(DType dtype) { return dtype == DType::kF32 ? 4 : 2; }

JAXOPS_INLINE F32 LoadRegister(Input from, Index at) {
  if (from.dtype == DType::kF32) return LoadRegister(static_cast<const float*>(from.data) + at);
  const Half* p = static_cast<const Half*>(from.data) + at;
  return from.dtype == DType::kBF16 ? LoadBF16(p) : LoadF16(p);
}

JAXOPS_INLINE Floats Load(Input from, Index at) {
  if (from.dtype == DType::kF32) return Load(static_cast<const float*>(from.data) + at);
  const Half* p = static_cast<const Half*>(from.data) + at;
  Floats x;
  if (from.dtype == DType::kBF16) {
    JAXOPS_UNROLL for (int i = 0; i < kParts; ++i) x.part[i] = LoadBF16(p + i * kLanes);
  } else {
    JAXOPS_UNROLL for (int i = 0; i < kParts; ++i) x.part[i] = LoadF16(p + i * kLanes);
  }
  return x;
}

JAXOPS_INLINE void Store(Output to, Index at, const Floats& x) {
  if (to.dtype == DType::kF32) return Store(static_cast<float*>(to.data) + at, x);
  Half* p = static_cast<Half*>(to.data) + at;
  if (to.dtype == DType::kBF16) {
    JAXOPS_UNROLL for (int i = 0; i < kParts; i += 2) { StoreBF16(p + i * kLanes, x.part[i], x.part[i + 1]); }
  } else {
    JAXOPS_UNROLL for (int i = 0; i < kParts; ++i) StoreF16(p + i * kLanes, x.part[i]);
  }
}

// The values that `dtype` would store.
JAXOPS_INLINE Floats Round(const Floats& x, DType dtype) {
  if (dtype == DType::kF32) return x;
  if (dtype == DType::kBF16) {
    return Map([](F32 a) JAXOPS_LAMBDA { return (F32)(RoundToBF16<U32>(a) & 0xFFFF0000); }, x);
  }
  Half halves[kWidth];
  Store(Output{halves, dtype}, 0, x);
  return Load(Input{halves, dtype}, 0);
}

}  // namespace jaxops::JAXOPS_ISA
