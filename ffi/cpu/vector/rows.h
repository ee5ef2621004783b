// Walking along a row, one Floats at a time, to its last element.
#pragma once

#include "cpu/vector/formats.h"

namespace jaxops::JAXOPS_ISA {

// How many lanes of a Floats are in bounds: all of them, or those left at the end of a row.
struct Whole {};
struct Partial {
  Index count;
};
// All of them, in arrays that are all of this dtype. That folds the branches, which are half of a short loop.
template <DType dtype>
struct Uniform {};

template <typename Array, typename Lanes>
JAXOPS_INLINE Array Typed(Array array, Lanes) {
  return array;
}
template <typename Array, DType dtype>
JAXOPS_INLINE Array Typed(Array array, Uniform<dtype>) {
  return {array.data, dtype};
}

// For an array of another dtype among them.
JAXOPS_INLINE Whole Untyped(Whole) { return {}; }
JAXOPS_INLINE Partial Untyped(Partial lanes) { return lanes; }
template <DType dtype>
JAXOPS_INLINE Whole Untyped(Uniform<dtype>) {
  return {};
}

template <typename Lanes>
JAXOPS_INLINE Floats Load(Input from, Index at, Lanes lanes) {
  return Load(Typed(from, lanes), at);
}
template <typename Lanes>
JAXOPS_INLINE void Store(Output to, Index at, Lanes lanes, const Floats& x) {
  Store(Typed(to, lanes), at, x);
}

// One register, of fewer than kLanes elements and then zeros.
__attribute__((noinline)) inline F32 LoadPadded(Input from, Index at, Index count) {
  float floats[kLanes] = {};
  Half halves[kLanes] = {};
  void* padded = from.dtype == DType::kF32 ? static_cast<void*>(floats) : halves;
  const Index size = ItemSize(from.dtype);
  __builtin_memcpy(padded, static_cast<const char*>(from.data) + at * size, count * size);
  return LoadRegister(Input{padded, from.dtype}, 0);
}

#if defined(JAXOPS_HAS_MASKS)
JAXOPS_INLINE Floats Load(Input from, Index at, Partial lanes) {
  const char* const first = static_cast<const char*>(from.data) + at * ItemSize(from.dtype);
  Floats x;
  if (from.dtype == DType::kF32) {
    JAXOPS_UNROLL for (int i = 0; i < kParts; ++i) x.part[i] =
        LoadBytes(first + 64 * i, 4 * lanes.count - 64 * i);
    return x;
  }
  const __m512i halves = (__m512i)LoadBytes(first, 2 * lanes.count);
  JAXOPS_UNROLL for (int i = 0; i < kParts; ++i) {
    const __m256i part = i ? _mm512_extracti64x4_epi64(halves, 1) : _mm512_castsi512_si256(halves);
    x.part[i] =
        from.dtype == DType::kF16 ? _mm512_cvtph_ps(part) : (F32)((U32)_mm512_cvtepu16_epi32(part) << 16);
  }
  return x;
}

JAXOPS_INLINE void Store(Output to, Index at, Partial lanes, const Floats& x) {
  char* const first = static_cast<char*>(to.data) + at * ItemSize(to.dtype);
  JAXOPS_UNROLL for (int i = 0; i < kParts; ++i) {
    if (to.dtype == DType::kF32) {
      StoreBytes(first + 64 * i, 4 * lanes.count - 64 * i, x.part[i]);
    } else {
      const __m256i part = to.dtype == DType::kF16
                               ? _mm512_cvtps_ph(x.part[i], _MM_FROUND_TO_NEAREST_INT)
                               : _mm512_cvtepi32_epi16((__m512i)(RoundToBF16<U32>(x.part[i]) >> 16));
      StoreBytes(first + 32 * i, Least(2 * lanes.count - 32 * i, 32), (F32)_mm512_castsi256_si512(part));
    }
  }
}
#else
// Lanes out of bounds read as zero. Whole registers are loaded directly, since a load from a fresh copy
// stalls.
__attribute__((noinline)) inline Floats Load(Input from, Index at, Partial lanes) {
  Floats x = 0.0f;
  JAXOPS_UNROLL for (int i = 0; i < kParts; ++i) {
    const Index first = at + i * kLanes, left = lanes.count - i * kLanes;
    if (left > 0) x.part[i] = left < kLanes ? LoadPadded(from, first, left) : LoadRegister(from, first);
  }
  return x;
}

__attribute__((noinline)) inline void Store(Output to, Index at, Partial lanes, Floats x) {
  float floats[kWidth];
  Half halves[kWidth];
  void* stored = to.dtype == DType::kF32 ? static_cast<void*>(floats) : halves;
  Store(Output{stored, to.dtype}, 0, x);
  const Index size = ItemSize(to.dtype);
  __builtin_memcpy(static_cast<char*>(to.data) + at * size, stored, lanes.count * size);
}
#endif

// Calls body(offset, lanes) for each Floats in a row of `count` elements.
template <typename Body>
JAXOPS_INLINE void ForEachGroup(Index count, Body body, Index offset = 0) {
  for (; offset + kWidth <= count; offset += kWidth) body(offset, Whole{});
  if (offset < count) body(offset, Partial{count - offset});
}

// The same for a body that loads and stores these arrays, and any others as Untyped. Two more copies of
// a body are slow to compile, so a caller that gains little turns them off.
template <bool specialise = true, typename Body, typename... Arrays>
JAXOPS_INLINE void ForEachGroupOf(Index count, Body body, [[maybe_unused]] Arrays... arrays) {
  Index offset = 0;
  if constexpr (specialise && !kIsPortable) {
    if (((!arrays.data || arrays.dtype == DType::kBF16) && ...)) {
      for (; offset + kWidth <= count; offset += kWidth) body(offset, Uniform<DType::kBF16>{});
    } else if (((!arrays.data || arrays.dtype == DType::kF16) && ...)) {
      for (; offset + kWidth <= count; offset += kWidth) body(offset, Uniform<DType::kF16>{});
    }
  }
  ForEachGroup(count, body, offset);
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
template <typename Array, typename Lanes>
JAXOPS_INLINE void PrefetchStream(Array array, Index at, Lanes lanes) {
  Prefetch(Typed(array, lanes), at + 1024);
}

}  // namespace jaxops::JAXOPS_ISA
