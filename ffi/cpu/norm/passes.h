// Passes over a row, from which the norms' vector code is built.
#pragma once

#include "cpu/norm/kernels.h"
#include "cpu/vector/reductions.h"

namespace jaxops::JAXOPS_ISA {

// Each pass runs over a group of rows before the next begins. The group stays in L1, and one row's square
// root overlaps with the next row's sums.
inline constexpr Index kGroupElements = 2048, kMostGroupRows = 16;
// A float32 sum takes a lane's share of this many columns, and is then added to a double.
inline constexpr Index kColsPerSum = 4096;

JAXOPS_INLINE Index RowsPerGroup(Index cols) {
  return cols < kGroupElements ? Least(kGroupElements / (cols ? cols : 1), kMostGroupRows) : 1;
}

// Calls body(col, lanes) for the columns from `col` to `end`. Lanes is Whole, or a Uniform.
template <typename Lanes, typename Body>
JAXOPS_INLINE void Pass(Index col, Index end, Body body) {
  for (; col + kWidth <= end; col += kWidth) body(col, Lanes{});
  if (col < end) body(col, Partial{end - col});
}

// A running sum in one register. With a whole Floats for each, AVX2 keeps them in memory.
struct Sum {
  F32 lanes{};

  JAXOPS_INLINE void Add(const Floats& x) {
    F32 parts = x.part[0];
    JAXOPS_UNROLL for (int i = 1; i < kParts; ++i) parts += x.part[i];
    lanes += parts;
  }

  JAXOPS_INLINE void AddProducts(const Floats& x, const Floats& y) {
    F32 parts = x.part[0] * y.part[0];
    JAXOPS_UNROLL for (int i = 1; i < kParts; ++i) parts = Fma(x.part[i], y.part[i], parts);
    lanes += parts;
  }

  JAXOPS_INLINE float Total() const {
    typedef float Quad __attribute__((vector_size(16)));
    Quad quad{lanes[0], lanes[1], lanes[2], lanes[3]};
    JAXOPS_UNROLL for (int i = 4; i < kLanes; i += 4) {
      quad += Quad{lanes[i], lanes[i + 1], lanes[i + 2], lanes[i + 3]};
    }
    return (quad[0] + quad[2]) + (quad[1] + quad[3]);
  }
};

template <int count>
struct Means {
  double of[count];
};

// The means along a row of whatever body(col, lanes, sums) adds to each of `count` sums.
template <typename Lanes, int count, typename Body>
JAXOPS_INLINE Means<count> MeansOfPass(Index cols, Body body) {
  Means<count> means{};
  for (Index first = 0; first < cols; first += kColsPerSum) {
    Sum sums[count];
    Pass<Lanes>(first, Least(cols, first + kColsPerSum),
                [&](Index col, auto lanes) JAXOPS_LAMBDA { body(col, lanes, sums); });
    JAXOPS_UNROLL for (int i = 0; i < count; ++i) means.of[i] += sums[i].Total();
  }
  const double share = 1 / static_cast<double>(cols ? cols : 1);
  JAXOPS_UNROLL for (int i = 0; i < count; ++i) means.of[i] *= share;
  return means;
}

template <typename Lanes>
JAXOPS_INLINE Floats Load(const NormRows& input, Index at, Lanes lanes) {
  const Floats x = Load(input.x, at, lanes);
  return input.residual.data ? x + Load(input.residual, at, lanes) : x;
}

// Starts bringing a Floats into L2. It may lie outside its array. In L1 it would evict a long row that is
// still in use, which made the backward a fifth slower at 4096 columns.
template <typename Array, typename Lanes>
JAXOPS_INLINE void Fetch(Array array, Index at, Lanes lanes) {
  const Index size = ItemSize(Typed(array, lanes).dtype);
  const auto address = reinterpret_cast<std::uintptr_t>(array.data) + static_cast<std::uintptr_t>(at * size);
  __builtin_prefetch(reinterpret_cast<const void*>(address), 0, 2);
  if (kWidth * size > 64) __builtin_prefetch(reinterpret_cast<const void*>(address + 64), 0, 2);
}

template <typename Array, typename Lanes>
JAXOPS_INLINE void FetchIfPresent(Array array, Index at, Lanes lanes) {
  if (array.data) Fetch(array, at, lanes);
}

template <typename... Arrays>
JAXOPS_INLINE bool AreBF16(Arrays... arrays) {
  return ((!arrays.data || arrays.dtype == DType::kBF16) && ...);
}

}  // namespace jaxops::JAXOPS_ISA
