// Rotating and rounding to int8, along rows or along columns.
#pragma once

#include "cpu/quantize/kernels.h"
#include "cpu/vector/pack.h"

namespace jaxops::JAXOPS_ISA {
namespace quantize {

inline constexpr Index kRowsAhead = 16;

JAXOPS_INLINE Index Padded(Index size) { return (size + kRotationSize - 1) / kRotationSize * kRotationSize; }

struct Signs {
  float values[kRotationSize] = {};
  // An eighth makes the rotation orthogonal.
  constexpr Signs() {
    for (int i = 0; i < kRotationSize; ++i) values[i] = __builtin_parity(i & 7 & i >> 3) ? -0.125f : 0.125f;
  }
};
inline constexpr Signs kSigns;

// Hadamard's transform across `count` values.
template <int count, typename T>
JAXOPS_INLINE void Butterflies(T* x) {
  JAXOPS_UNROLL for (int step = 1; step < count; step *= 2) {
    JAXOPS_UNROLL for (int i = 0; i < count; ++i) {
      if (i & step) continue;
      const T sum = x[i] + x[i + step];
      x[i + step] = x[i] - x[i + step];
      x[i] = sum;
    }
  }
}

template <int step = 1>
JAXOPS_INLINE F32 ButterfliesOfLanes(F32 x) {
  if constexpr (step == kLanes) {
    return x;
  } else {
    F32 other{}, sign{};
    JAXOPS_UNROLL for (int i = 0; i < kLanes; ++i) other[i] = x[i ^ step], sign[i] = i & step ? -1 : 1;
    return ButterfliesOfLanes<2 * step>(Fma(x, sign, other));
  }
}

JAXOPS_INLINE I32 Raised(I32 peak, F32 x) {
  const I32 size = (I32)x & 0x7FFFFFFF;
  return size > peak ? size : peak;
}

// The nearest integer is in the low bits.
JAXOPS_INLINE U32 Level(F32 x, F32 factor) { return (U32)(x * factor + Splat(0x1.8p23f)); }

JAXOPS_INLINE DType RoundTo(const Source& from) {
  return from.round_to == from.values.dtype ? DType::kF32 : from.round_to;
}

template <typename Body>
JAXOPS_INLINE void WithLanes(const Source& from, Body body) {
  if (!kIsPortable && from.values.dtype == DType::kBF16 && RoundTo(from) == DType::kF32) {
    return body(Uniform<DType::kBF16>{}, DType::kF32);
  }
  body(Whole{}, RoundTo(from));
}

inline void RotateRows(const Source& source, const Block block, float* rotated, Peak* peaks) {
  constexpr int kRegisters = kRotationSize / kLanes;
  const Source from = source;
  WithLanes(from, [&](auto whole, DType round_to) JAXOPS_LAMBDA {
    for (Index row = 0; row < block.rows; ++row) {
      const Index start = (block.row + row) * from.stride + block.col;
      I32 peak{};
      for (Index col = 0; col < block.cols; col += kRotationSize, rotated += kRotationSize) {
        F32 x[kRegisters];
        JAXOPS_UNROLL for (int i = 0; i < kRotationSize; i += kWidth) {
          const Index at = start + col + i, rest = block.cols - col - i;
          PrefetchStream(from.values, at, whole);
          const Floats read =
              rest >= kWidth ? Load(from.values, at, whole) : Load(from.values, at, Partial{rest});
          const Floats signed_ = Round(read, round_to) * Load(kSigns.values + i);
          JAXOPS_UNROLL for (int p = 0; p < kParts; ++p) x[i / kLanes + p] =
              ButterfliesOfLanes(signed_.part[p]);
        }
        Butterflies<kRegisters>(x);
        JAXOPS_UNROLL for (int i = 0; i < kRegisters; ++i) {
          peak = Raised(peak, x[i]);
          StoreRegister(rotated + i * kLanes, x[i]);
        }
      }
      Peak highest = peaks[row];
      for (int i = 0; i < kLanes; ++i) highest = peak[i] > highest ? peak[i] : highest;
      peaks[row] = highest;
    }
  });
}

inline void RoundRows(const float* rotated, const Block block, const float* factors, std::int8_t* levels,
                      Index stride) {
  // GCC narrows a register well only if it halves it.
  typedef std::uint16_t Shorts __attribute__((vector_size(2 * kLanes)));
  typedef std::uint8_t Bytes __attribute__((vector_size(kLanes), aligned(1)));
  const Index width = Padded(block.cols);
  for (Index row = 0; row < block.rows; ++row, levels += stride, rotated += width) {
    const F32 factor = Splat(factors[row]);
    for (Index col = 0; col < width; col += kLanes) {
      const Shorts shorts = __builtin_convertvector(Level(LoadRegister(rotated + col), factor), Shorts);
      *(Bytes*)(levels + col) = __builtin_convertvector(shorts, Bytes);
    }
  }
}

// Eight rows at a time, and then every eighth.
inline void RotateColumns(const Source& source, const Block block, float* rotated, Peak* peaks) {
  const Source from = source;
  const Index width = Padded(block.cols);
  for (Index first = 0; first < block.rows; first += kRotationSize, rotated += kRotationSize * width) {
    WithLanes(from, [&](auto whole, DType round_to) JAXOPS_LAMBDA {
      for (Index row = 0; row < kRotationSize; row += 8) {
        const Index start = (block.row + first + row) * from.stride + block.col,
                    rows = block.rows - first - row;
        const auto transform = [&](Index col, auto read) JAXOPS_LAMBDA {
          Floats x[8];
          JAXOPS_UNROLL for (int i = 0; i < 8; ++i) {
            x[i] = Round(read(i, start + i * from.stride + col), round_to) * kSigns.values[row + i];
          }
          Butterflies<8>(x);
          JAXOPS_UNROLL for (int i = 0; i < 8; ++i) Store(rotated + (row + i) * width + col, x[i]);
        };
        Index col = 0;
        for (; rows >= 8 && col + kWidth <= block.cols; col += kWidth) {
          transform(col, [&](int, Index at) JAXOPS_LAMBDA {
            Prefetch(Typed(from.values, whole), at + kRowsAhead * from.stride);
            return Load(from.values, at, whole);
          });
        }
        for (; col < width; col += kWidth) {
          transform(col, [&](int i, Index at) {
            return Load(from.values, at, Partial{i < rows ? block.cols - col : 0});
          });
        }
      }
    });
    for (Index col = 0; col < width; col += kLanes) {
      I32 peak;
      __builtin_memcpy(&peak, peaks + col, sizeof peak);
      for (float* at = rotated + col; at < rotated + 8 * width; at += width) {
        F32 x[8];
        JAXOPS_UNROLL for (int i = 0; i < 8; ++i) x[i] = LoadRegister(at + 8 * i * width);
        Butterflies<8>(x);
        JAXOPS_UNROLL for (int i = 0; i < 8; ++i) {
          peak = Raised(peak, x[i]);
          StoreRegister(at + 8 * i * width, x[i]);
        }
      }
      __builtin_memcpy(peaks + col, &peak, sizeof peak);
    }
  }
}

// Four rows make a row of words, and squares of those are transposed.
inline void RoundColumns(const float* rotated, const Block block, const float* factors, std::int8_t* levels,
                         Index stride) {
  const Index width = Padded(block.cols), depth = Padded(block.rows);
  for (Index row = 0; row < depth; row += 4 * kLanes) {
    for (Index col = 0; col < block.cols; col += kLanes) {
      alignas(64) float square[kLanes * kLanes];
      const F32 factor = LoadRegister(factors + col);
      for (int word = 0; word < kLanes; ++word) {
        U32 packed{};
        JAXOPS_UNROLL for (int i = 0; i < 4; ++i) {
          packed |= (Level(LoadRegister(rotated + (row + 4 * word + i) * width + col), factor) & 0xFF)
                    << 8 * i;
        }
        StoreRegister(square + word * kLanes, (F32)packed);
      }
      for (Index c = 0; c < kLanes; c += 4) {
        F32 columns[4];
        TransposeQuads(square + c, kLanes, columns);
        JAXOPS_UNROLL for (int i = 0; i < 4; ++i) {
          if (col + c + i >= block.cols) break;
          std::int8_t* const to = levels + (col + c + i) * stride + row;
          PrefetchLine(to, 1, 64);
          __builtin_memcpy(to, &columns[i], sizeof(F32));
        }
      }
    }
  }
}

}  // namespace quantize

inline constexpr QuantizeKernels kQuantize = {{quantize::RotateRows, quantize::RoundRows},
                                              {quantize::RotateColumns, quantize::RoundColumns}};

}  // namespace jaxops::JAXOPS_ISA
