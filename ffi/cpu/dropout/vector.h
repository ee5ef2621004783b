// Dropout. docs/dropout.md defines the mask, which must never change.
#pragma once

#include "cpu/dropout/kernels.h"
#include "cpu/vector/rows.h"

namespace jaxops::JAXOPS_ISA {

// A group of 128 columns takes 32 hashes. Each gives 16 bits to four columns that are 32 apart.
inline constexpr int kMaskGroup = 128, kHashesPerGroup = 32;

// Threefry-2x32 with 20 rounds (Salmon et al., 2011), on kParts registers at once.
JAXOPS_INLINE void Threefry(const std::uint32_t (&key)[2], U32 (&a)[kParts], U32 (&b)[kParts]) {
  constexpr int kRotations[8] = {13, 15, 26, 6, 17, 29, 16, 24};
  const std::uint32_t schedule[3] = {key[0], key[1], key[0] ^ key[1] ^ 0x1BD11BDA};
  JAXOPS_UNROLL for (std::uint32_t injection = 0; injection <= 5; ++injection) {
    JAXOPS_UNROLL for (int i = 0; i < kParts; ++i) {
      a[i] += schedule[injection % 3];
      b[i] += schedule[(injection + 1) % 3] + injection;
    }
    if (injection == 5) break;
    JAXOPS_UNROLL for (int round = 0; round < 4; ++round) {
      const int bits = kRotations[injection % 2 * 4 + round];
      JAXOPS_UNROLL for (int i = 0; i < kParts; ++i) {
        a[i] += b[i];
        b[i] = RotateLeft(b[i], bits) ^ a[i];
      }
    }
  }
}

// Writes all ones for each kept column of a group, and zero for the others.
JAXOPS_INLINE void FillMask(const DropoutRow& row, Index group, float* mask) {
  U32 lane{};
  JAXOPS_UNROLL for (int i = 0; i < kLanes; ++i) lane[i] = i;
  const int highest_dropped = static_cast<int>(row.threshold) - 1;
  for (Index first = 0; first < kHashesPerGroup; first += kWidth) {
    U32 a[kParts], b[kParts];
    JAXOPS_UNROLL for (int i = 0; i < kParts; ++i) {
      a[i] = lane + static_cast<std::uint32_t>(group * kHashesPerGroup + first + i * kLanes);
      b[i] = U32{} + row.row;
    }
    Threefry(row.key, a, b);
    JAXOPS_UNROLL for (int i = 0; i < kParts; ++i) {
      const U32 fields[4] = {a[i] & 0xFFFF, a[i] >> 16, b[i] & 0xFFFF, b[i] >> 16};
      JAXOPS_UNROLL for (int field = 0; field < 4; ++field) {
        StoreRegister(mask + field * kHashesPerGroup + first + i * kLanes,
                      (F32)((I32)fields[field] > highest_dropped));
      }
    }
  }
}

// Masking the bits, unlike multiplying by zero, drops an infinity too.
JAXOPS_INLINE Floats Masked(const Floats& values, const Floats& mask) {
  return Map([](F32 value, F32 keep) JAXOPS_LAMBDA { return (F32)((U32)value & (U32)keep); }, values, mask);
}

inline void DropRow(const DropoutRow& parameters, Input x, Output out, Index count) {
  const DropoutRow row = parameters;
  alignas(64) float mask[kMaskGroup + kWidth] = {};
  if (row.broadcast) {
    FillMask(row, row.first_column / kMaskGroup, mask);
    for (Index i = 0; i < kMaskGroup; ++i)
      __builtin_memmove(mask + i, mask + row.first_column % kMaskGroup, 4);
  }
  for (Index done = 0; done < count;) {
    const Index column = row.broadcast ? 0 : row.first_column + done, skipped = column % kMaskGroup;
    const Index width = Least(kMaskGroup - skipped, count - done);
    if (!row.broadcast) FillMask(row, column / kMaskGroup, mask);
    const auto group = [&](Index offset, auto lanes) JAXOPS_LAMBDA {
      const Index at = done + offset;
      PrefetchStream(x, at, lanes);
      PrefetchStream(out, at, lanes);
      Store(out, at, lanes, Masked(Load(x, at, lanes) * row.scale, Load(mask + skipped + offset)));
    };
    ForEachGroupOf(width, group, x, out);
    done += width;
  }
}

// One hash for each element, which is no waste on rows too narrow to share a hash.
inline void DropAnywhere(const DropoutRow& parameters, const std::uint32_t* rows,
                         const std::uint32_t* columns, Input x, Output out, Index count) {
  const DropoutRow settings = parameters;
  const int highest_dropped = static_cast<int>(settings.threshold) - 1;
  ForEachGroup(count, [&](Index at, auto lanes) JAXOPS_LAMBDA {
    U32 column[kParts], a[kParts], b[kParts];
    JAXOPS_UNROLL for (int i = 0; i < kParts; ++i) {
      __builtin_memcpy(&column[i], columns + at + i * kLanes, sizeof(U32));
      __builtin_memcpy(&b[i], rows + at + i * kLanes, sizeof(U32));
      a[i] = column[i] / kMaskGroup * kHashesPerGroup + column[i] % kHashesPerGroup;
    }
    Threefry(settings.key, a, b);
    Floats mask;
    JAXOPS_UNROLL for (int i = 0; i < kParts; ++i) {
      const U32 word = (column[i] & 2 * kHashesPerGroup) == 0 ? a[i] : b[i];
      const U32 field = (column[i] & kHashesPerGroup) == 0 ? word & 0xFFFF : word >> 16;
      mask.part[i] = (F32)((I32)field > highest_dropped);
    }
    Store(out, at, lanes, Masked(Load(x, at, lanes) * settings.scale, mask));
  });
}

inline constexpr DropoutKernels kDropout{DropRow, DropAnywhere};

}  // namespace jaxops::JAXOPS_ISA
