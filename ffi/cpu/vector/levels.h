// Exact products of int8 levels. An instruction set describes its way in a struct:
//
//   kPerWord                      4 levels in a word, or 2 that are widened to int16
//   kUnsignedRight                whether the right factor must have 128 added
//   AddProducts(word, words, sum) adds the dot product of `word`, which is in every lane, with each of
//   `words`
#pragma once

#include "cpu/vector/multiply.h"
#include "cpu/vector/pack.h"

namespace jaxops::JAXOPS_ISA {

template <typename Way>
JAXOPS_INLINE U32 LoadWords(const std::int8_t* levels) {
  if constexpr (Way::kPerWord == 4) {
    return (U32)LoadRegister(reinterpret_cast<const float*>(levels));
  } else {
    typedef std::int8_t Narrow __attribute__((vector_size(2 * kLanes)));
    typedef std::int16_t Wide __attribute__((vector_size(4 * kLanes)));
    Narrow narrow;
    __builtin_memcpy(&narrow, levels, sizeof narrow);
    return (U32) __builtin_convertvector(narrow, Wide);
  }
}

// A left row keeps what its sums start from in its padding. That takes the right factor's 128 out again.
inline constexpr Index kStartOfSums = kBlockDepth;

template <typename Way, bool is_right>
void PackLevels(const Source& from, Block block, const Packed to, float*) {
  constexpr Index kStep = Way::kPerWord * kLanes;
  constexpr std::uint32_t kOffsets = 0x80808080;
  for (Index row = 0; row < block.rows; ++row) {
    const auto* levels =
        static_cast<const std::int8_t*>(from.values.data) + (block.row + row) * from.stride + block.col;
    float* const packed = to.data + row * to.row_step;
    U32 excess{};
    const auto pack = [&](std::uint64_t word, U32 words) JAXOPS_LAMBDA {
      if constexpr (Way::kUnsignedRight && is_right) words ^= kOffsets;
      if constexpr (Way::kUnsignedRight && !is_right)
        excess = Way::AddProducts(words, U32{} + kOffsets, excess);
      StoreRegister(packed + word / kTileCols * to.group_step + word % kTileCols, (F32)words);
    };
    Index col = 0;
    for (; col + kStep <= block.cols; col += kStep) {
      PrefetchLine(levels, 1, col + kPrefetchRows * from.stride);
      pack(col / Way::kPerWord, LoadWords<Way>(levels + col));
    }
    if (col < block.cols) {
      std::int8_t padded[kStep] = {};
      __builtin_memcpy(padded, levels + col, block.cols - col);
      pack(col / Way::kPerWord, LoadWords<Way>(padded));
    }
    if constexpr (Way::kUnsignedRight && !is_right) {
      std::uint32_t start = 0;
      for (int i = 0; i < kLanes; ++i) start -= excess[i];
      __builtin_memcpy(packed + kStartOfSums, &start, sizeof start);
    }
  }
}

template <typename Way>
struct LevelArithmetic {
  static JAXOPS_INLINE U32 InEveryLane(const float* word) {
    std::uint32_t bits;
    __builtin_memcpy(&bits, word, sizeof bits);
    return U32{} + bits;
  }
  static JAXOPS_INLINE F32 Start(const float* row) {
    return Way::kUnsignedRight ? (F32)InEveryLane(row + kStartOfSums) : F32{};
  }
  static JAXOPS_INLINE F32 AddProducts(const float* word, F32 words, F32 sum) {
    return (F32)Way::AddProducts(InEveryLane(word), (U32)words, (U32)sum);
  }
  static JAXOPS_INLINE F32 Add(F32 a, F32 b) { return (F32)((U32)a + (U32)b); }
};

inline void ScaleSums(float* sums, Index stride, const Block block, const float* of_rows,
                      const float* of_columns) {
  for (Index col = 0; col < block.cols; col += kLanes) {
    const Index at = block.col + col, rest = block.cols - col;
    const F32 scales = rest < kLanes ? LoadPadded({of_columns}, at, rest) : LoadRegister(of_columns + at);
    for (Index row = 0; row < block.rows; ++row) {
      float* const sum = sums + row * stride + col;
      StoreRegister(sum,
                    __builtin_convertvector((I32)LoadRegister(sum), F32) * of_rows[block.row + row] * scales);
    }
  }
}

template <typename Way>
constexpr Microkernel MicrokernelFor() {
  return {kTileRows,
          kTileCols,
          Way::kPerWord,
          DType::kI8,
          {},
          {PackLevels<Way, false>, PackTransposed<PackLevels<Way, true>, 1, Way::kPerWord>},
          Multiply<LevelArithmetic<Way>, kTileRows == 12>,
          nullptr,
          ScaleSums};
}

}  // namespace jaxops::JAXOPS_ISA
