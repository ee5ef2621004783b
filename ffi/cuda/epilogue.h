// The backward's epilogue: dz and dbias in one pass over dout.
#pragma once

#include "cuda/context.h"

namespace jaxops::gpu {

// dz = dout * activation'(preactivation), all [rows, cols], and dbias = bias_sum + its unrounded rows.
struct Epilogue {
  Index rows, cols;
  Activation activation;
  Input dout, preactivation;
  Output dz, dbias;  // Each may be absent.
  Input bias_sum;    // May be absent, or `dbias`.
};

// There are no atomics: the order of the sums is fixed by the shape, for buffers aligned as XLA's are.
void Enqueue(const Stream& stream, const Epilogue& epilogue);

}  // namespace jaxops::gpu
