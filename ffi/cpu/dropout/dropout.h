// Dropout, on threads.
#pragma once

#include "cpu/dropout/kernels.h"
#include "cpu/parallel.h"

namespace jaxops {

// x and out are [examples, rows, cols]. Each example has its own key and rate.
struct Dropout {
  Index examples = 0, rows = 0, cols = 0;
  Input x;
  Output out;
  const std::uint32_t* settings = nullptr;     // [examples, kDropoutSettings]
  const std::uint32_t* row_numbers = nullptr;  // [examples, rows]: each row's position in the whole mask
  bool broadcast_columns = false;
};

// The key's two words, the first column's position, the threshold, and the bits of the float32 scale.
inline constexpr Index kDropoutSettings = 5;

void RunDropout(const Context& context, const Dropout& dropout);

}  // namespace jaxops
