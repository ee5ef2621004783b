// Chooses among the instruction sets at run time.
#pragma once

#include <string_view>
#include <vector>

#include "cpu/kernels.h"

namespace jaxops {

// The instruction sets that this CPU can run, best first.
const std::vector<const Kernels*>& AvailableKernels();

// The best one, unless SelectKernels named another.
const Kernels& ActiveKernels();

// Returns false, and changes nothing, if `name` is not available.
bool SelectKernels(std::string_view name);

// Whether the active kernels take fewer instructions for int8 than for floats.
bool MultipliesInt8Faster();

// Whether the CPU has instructions that multiply bfloat16 matrices faster than our kernels do.
bool HasBFloat16MatrixUnits();

}  // namespace jaxops
