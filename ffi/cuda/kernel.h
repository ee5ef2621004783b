// The one kernel: dz = dout * activation'(preactivation), and the column sums of each slice of its rows.
#pragma once

#include "cpu/vector/activations.h"
#include "cuda/packet.h"

namespace jaxops::gpu {

// Three blocks leave each thread 80 registers. Without a bound, ptxas aims at 64 and spills.
inline constexpr int kThreads = 256, kResidentBlocks = 3;

// A block takes a tile: `slice_rows` rows of a strip that is `lanes` packets wide.
struct Pass {
  Index rows, cols;
  Input dout, preactivation;
  Output dz;     // [rows, cols], if wanted.
  Output sums;   // [slices, cols], if wanted.
  Input addend;  // [cols], added to the sums. It may be `sums`.
  Index slices, slice_rows, strips;
  int lanes;  // A power of two.
};

// One packet's columns, in every `step`th row of [row, end).
template <Activation kind, int kCount>
JAXOPS_INLINE void ProcessRows(const Pass& pass, Index row, Index end, int step, Index col,
                               float (&sums)[kCount]) {
  constexpr int kInFlight = kCount == 1 ? 4 : 2;
  constexpr bool kActivated = kind != Activation::kIdentity;
  const Index stride = step * pass.cols, stop = end * pass.cols;
#pragma unroll 1
  for (Index first = row * pass.cols + col; first < stop; first += kInFlight * stride) {
    Packet<kCount> dout[kInFlight] = {}, preactivation[kInFlight] = {};
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      if (const Index at = first + i * stride; at < stop) {
        dout[i] = Fetch<kCount>(pass.dout, at);
        if (kActivated) preactivation[i] = Fetch<kCount>(pass.preactivation, at);
      }
    }
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      if (const Index at = first + i * stride; at < stop) {
        float dz[kCount], z[kCount];
        Widen(dout[i], pass.dout.dtype, dz);
        Widen(preactivation[i], pass.preactivation.dtype, z);
#pragma unroll
        for (int j = 0; j < kCount; ++j) {
          if (kActivated) dz[j] *= Activate<kind>(z[j]).slope;
          sums[j] += dz[j];
        }
        if (pass.dz.data) Store(pass.dz, at, dz);
      }
    }
  }
}

// Leaves in the first `lanes` threads the totals of every `lanes`th one, added as a fixed tree.
template <int kCount>
JAXOPS_INLINE void SumOverBlock(int lanes, float (&sums)[kCount]) {
  __shared__ float shared[kCount][kThreads];
  const int thread = threadIdx.x;
  // Each slot is written once, by the step in which its thread retires.
#pragma unroll 1
  for (int half = kThreads / 2; half >= lanes; half /= 2) {
    if (half <= thread && thread < 2 * half) {
#pragma unroll
      for (int j = 0; j < kCount; ++j) shared[j][thread] = sums[j];
    }
    __syncthreads();
    if (thread < half) {
#pragma unroll
      for (int j = 0; j < kCount; ++j) sums[j] += shared[j][thread + half];
    }
  }
}

template <Activation kind, int kCount>
__global__ void __launch_bounds__(kThreads, kResidentBlocks) EpilogueKernel(const Pass pass) {
  const int lane = threadIdx.x % pass.lanes, step = kThreads / pass.lanes;
  const Index slice = blockIdx.x / pass.strips, begin = slice * pass.slice_rows;
  const Index end = pass.rows - begin < pass.slice_rows ? pass.rows : begin + pass.slice_rows;
  const Index col = (blockIdx.x % pass.strips * pass.lanes + lane) * kCount;
  float sums[kCount] = {};
  if (col < pass.cols) ProcessRows<kind>(pass, begin + threadIdx.x / pass.lanes, end, step, col, sums);
  if (!pass.sums.data) return;

  SumOverBlock(pass.lanes, sums);
  if (col >= pass.cols || static_cast<int>(threadIdx.x) >= pass.lanes) return;
  if (pass.addend.data) {
    float addend[kCount];
    Widen(Fetch<kCount>(pass.addend, col), pass.addend.dtype, addend);
#pragma unroll
    for (int j = 0; j < kCount; ++j) sums[j] += addend[j];
  }
  Store(pass.sums, slice * pass.cols + col, sums);
}

}  // namespace jaxops::gpu
