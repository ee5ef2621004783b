// What dropout's vector code provides. Like cpu/types.h, this header has no function bodies.
#pragma once

#include "cpu/types.h"

namespace jaxops {

// One row of dropout. An element is kept if its 16 random bits are at least `threshold`.
struct DropoutRow {
  std::uint32_t key[2], row, first_column, threshold;
  float scale;
  bool broadcast;  // The whole row shares the first column's fate.
};

struct DropoutKernels {
  void (*row)(const DropoutRow& row, Input x, Output out, Index count);
  // Each element has a row and a column of its own. Both arrays need room up to a multiple of kMaxWidth.
  void (*anywhere)(const DropoutRow& settings, const std::uint32_t* rows, const std::uint32_t* columns,
                   Input x, Output out, Index count);
};

}  // namespace jaxops
