// A thread's adjacent elements, in any of the three dtypes. The dtype is a run-time value: the whole
// grid takes the same branch, and every mix of dtypes gets 16-byte accesses.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include "cuda/floats.h"

namespace jaxops::gpu {

inline constexpr int kWide = 8;  // 16 bytes of a 16-bit dtype.

// Hides that a dtype is the same in every iteration. nvcc would copy the loop for each mix of dtypes,
// and take over a minute for each architecture.
JAXOPS_INLINE DType Unhoisted(DType dtype) {
  int bits = static_cast<int>(dtype);
  asm volatile("" : "+r"(bits));
  return static_cast<DType>(bits);
}

// Elements as they are stored. Fetching is apart from widening, so that several loads can be in flight.
template <int kCount>
struct Packet {
  std::uint32_t words[kCount];
};

template <int kCount>
JAXOPS_INLINE Packet<kCount> Fetch(Input from, Index at) {
  const bool is_float32 = Unhoisted(from.dtype) == DType::kF32;
  const char* address = static_cast<const char*>(from.data) + at * (is_float32 ? 4 : 2);
  if constexpr (kCount == 1) {
    if (is_float32) return {{*reinterpret_cast<const std::uint32_t*>(address)}};
    return {{*reinterpret_cast<const std::uint16_t*>(address)}};
  } else {
    const uint4* quads = reinterpret_cast<const uint4*>(address);
    const uint4 low = quads[0], high = is_float32 ? quads[1] : uint4{};
    return {{low.x, low.y, low.z, low.w, high.x, high.y, high.z, high.w}};
  }
}

template <int kCount>
JAXOPS_INLINE void Widen(const Packet<kCount>& packet, DType dtype, float (&values)[kCount]) {
  const auto half = [&](int i) { return static_cast<std::uint16_t>(packet.words[i / 2] >> i % 2 * 16); };
  dtype = Unhoisted(dtype);
  if (dtype == DType::kF32) {
#pragma unroll
    for (int i = 0; i < kCount; ++i) values[i] = BitCast<float>(packet.words[i]);
  } else if (dtype == DType::kBF16) {
#pragma unroll
    for (int i = 0; i < kCount; ++i) values[i] = BitCast<float>(std::uint32_t{half(i)} << 16);
  } else {
#pragma unroll
    for (int i = 0; i < kCount; ++i) values[i] = __half2float(BitCast<__half>(half(i)));
  }
}

// Rounds to nearest even, with the first value in the low half.
JAXOPS_INLINE std::uint32_t RoundPair(float first, float second, DType dtype) {
  return dtype == DType::kBF16 ? BitCast<std::uint32_t>(__floats2bfloat162_rn(first, second))
                               : BitCast<std::uint32_t>(__floats2half2_rn(first, second));
}

template <int kCount>
JAXOPS_INLINE void Store(Output to, Index at, const float (&x)[kCount]) {
  to.dtype = Unhoisted(to.dtype);
  if (to.dtype == DType::kF32) {
    float* address = static_cast<float*>(to.data) + at;
    if constexpr (kCount == 1) {
      *address = x[0];
    } else {
      reinterpret_cast<float4*>(address)[0] = {x[0], x[1], x[2], x[3]};
      reinterpret_cast<float4*>(address)[1] = {x[4], x[5], x[6], x[7]};
    }
    return;
  }
  std::uint16_t* address = static_cast<std::uint16_t*>(to.data) + at;
  if constexpr (kCount == 1) {
    *address = static_cast<std::uint16_t>(RoundPair(x[0], 0, to.dtype));
  } else {
    *reinterpret_cast<uint4*>(address) = {RoundPair(x[0], x[1], to.dtype), RoundPair(x[2], x[3], to.dtype),
                                          RoundPair(x[4], x[5], to.dtype), RoundPair(x[6], x[7], to.dtype)};
  }
}

}  // namespace jaxops::gpu
