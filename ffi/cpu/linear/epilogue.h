// The parts of a linear layer around its products, for when XLA multiplies faster than we do.
#pragma once

#include "cpu/parallel.h"

namespace jaxops {

// In one pass: to <- from[rows, cols], and sums <- its unrounded column sums. Either may be absent.
void Epilogue(const Context& context, Index rows, Index cols, const Source& from, const Sink& to,
              const Sink& sums);

}  // namespace jaxops
