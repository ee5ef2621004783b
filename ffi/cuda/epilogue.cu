#include <algorithm>
#include <limits>

#include "cpu/arrays.h"
#include "cuda/epilogue.h"
#include "cuda/kernel.h"

namespace jaxops::gpu {
namespace {

constexpr int kWarp = 32;
// Eight rows a thread keep the slices' sums to a few percent of the traffic.
constexpr Index kRowsPerThread = 8, kMaxSlices = 4096;
// Summing the slices is little work, so it takes narrow strips to have enough blocks.
constexpr int kFinalStripCols = 32;

int PacketSize(const Pass& pass) {
  const void* arrays[] = {pass.dout.data, pass.preactivation.data, pass.dz.data, pass.sums.data,
                          pass.addend.data};
  const bool aligned =
      std::all_of(std::begin(arrays), std::end(arrays), [](auto data) { return Alignment(data) >= 16; });
  return aligned && pass.cols % kWide == 0 ? kWide : 1;
}

void CutIntoStrips(Pass& pass, int packet, int most_lanes) {
  for (pass.lanes = 1; pass.lanes < most_lanes && pass.lanes * packet < pass.cols;) pass.lanes *= 2;
  pass.strips = CeilDiv(pass.cols, pass.lanes * packet);
}

void Launch(const Stream& stream, Activation activation, int packet, Pass pass) {
  const Index blocks = pass.slices * pass.strips;
  if (blocks > std::numeric_limits<int>::max()) {
    throw std::invalid_argument("n is too large for one grid; got " + std::to_string(pass.cols));
  }
  void (*kernel)(Pass) = nullptr;
  WithActivation(activation, [&](auto kind) {
    constexpr Activation kKind = decltype(kind)::value;
    kernel = packet == kWide ? EpilogueKernel<kKind, kWide> : EpilogueKernel<kKind, 1>;
  });
  void* arguments[] = {&pass};
  JAXOPS_CHECKED(cudaLaunchKernel, reinterpret_cast<const void*>(kernel), dim3(static_cast<unsigned>(blocks)),
                 dim3(kThreads), arguments, 0, stream.handle);
}

// Rounds the sum of float32 [slices, cols] into dbias.
void SumSlices(const Stream& stream, const Epilogue& epilogue, Index slices) {
  Pass pass{slices,
            epilogue.cols,
            {stream.workspace, DType::kF32},
            {},
            {},
            epilogue.dbias,
            epilogue.bias_sum,
            1,
            slices,
            0,
            0};
  const int packet = PacketSize(pass);
  CutIntoStrips(pass, packet, kFinalStripCols / packet);
  Launch(stream, Activation::kIdentity, packet, pass);
}

}  // namespace

void Enqueue(const Stream& stream, const Epilogue& epilogue) {
  const auto& [rows, cols, activation, dout, preactivation, dz, dbias, bias_sum] = epilogue;
  if (cols == 0 || !(dz.data || dbias.data)) return;
  Pass pass{rows, cols, dout, preactivation, dz, dbias, bias_sum, 0, 0, 0, 0};
  const int packet = PacketSize(pass);
  CutIntoStrips(pass, packet, kWarp);

  const Index room = dbias.data ? stream.workspace_bytes / Bytes(DType::kF32, cols) : kMaxSlices;
  const Index unit = kRowsPerThread * kThreads / pass.lanes, some_rows = std::max<Index>(rows, 1);
  pass.slice_rows = RoundUp(CeilDiv(some_rows, std::clamp<Index>(room, 1, kMaxSlices)), unit);
  pass.slices = CeilDiv(some_rows, pass.slice_rows);
  if (pass.slices == 1 || !dbias.data) return Launch(stream, activation, packet, pass);

  pass.sums = {stream.workspace, DType::kF32};
  pass.addend = {};
  Launch(stream, activation, packet, pass);
  SumSlices(stream, epilogue, pass.slices);
}

}  // namespace jaxops::gpu
