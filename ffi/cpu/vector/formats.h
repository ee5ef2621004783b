// Loading and storing Floats in any of the three dtypes. The dtype is a run-time value: its branch
// is always predicted, and every mix of dtypes gets the vector path.
#pragma once

#include "cpu/vector/floats.h"

namespace jaxops::JAXOPS_ISA {

JAXOPS_INLINE Index ItemSize(DType dtype) { return dtype == DType::kF32 ? 4 : 2; }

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

// How many lanes of a Floats are in bounds: all of them, or those left at the end of a row.
struct Whole {};
struct Partial {
  Index count;
};

JAXOPS_INLINE Floats Load(Input from, Index at, Whole) { return Load(from, at); }
JAXOPS_INLINE void Store(Output to, Index at, Whole, const Floats& x) { Store(to, at, x); }

// Lanes out of bounds read as zero.
__attribute__((noinline)) inline Floats Load(Input from, Index at, Partial lanes) {
  float floats[kWidth] = {};
  Half halves[kWidth] = {};
  void* padded = from.dtype == DType::kF32 ? static_cast<void*>(floats) : halves;
  const Index size = ItemSize(from.dtype);
  __builtin_memcpy(padded, static_cast<const char*>(from.data) + at * size, lanes.count * size);
  return Load(Input{padded, from.dtype}, 0);
}

__attribute__((noinline)) inline void Store(Output to, Index at, Partial lanes, Floats x) {
  float floats[kWidth];
  Half halves[kWidth];
  void* stored = to.dtype == DType::kF32 ? static_cast<void*>(floats) : halves;
  Store(Output{stored, to.dtype}, 0, x);
  const Index size = ItemSize(to.dtype);
  __builtin_memcpy(static_cast<char*>(to.data) + at * size, stored, lanes.count * size);
}

// Calls body(offset, lanes) for each Floats in a row of `count` elements.
template <typename Body>
JAXOPS_INLINE void ForEachGroup(Index count, Body body) {
  Index offset = 0;
  for (; offset + kWidth <= count; offset += kWidth) body(offset, Whole{});
  if (offset < count) body(offset, Partial{count - offset});
}

// Starts fetching the cache line of an element, which may lie outside its array.
JAXOPS_INLINE void PrefetchLine(const void* data, Index item_size, Index at) {
  const auto address = reinterpret_cast<std::uintptr_t>(data) + static_cast<std::uintptr_t>(at * item_size);
  __builtin_prefetch(reinterpret_cast<const void*>(address));
}

// The same for a whole Floats, of an Input or Output.
template <typename Array>
JAXOPS_INLINE void Prefetch(Array array, Index at) {
  PrefetchLine(array.data, ItemSize(array.dtype), at);
  if (kWidth > 16 && array.dtype == DType::kF32) PrefetchLine(array.data, 4, at + 16);
}

// Keeps memory busy while a long formula runs, and across page boundaries, where the hardware stops.
template <typename Array>
JAXOPS_INLINE void PrefetchStream(Array array, Index at) {
  Prefetch(array, at + 1024);
}

}  // namespace jaxops::JAXOPS_ISA
