#include "cpu/quantize/quantize.h"

#include <algorithm>
#include <cstring>

#include "cpu/runs.h"

namespace jaxops {
namespace {

constexpr Index kMostLines = 256;
// In floats. Rows stay in L1 between the two passes, and columns in L2.
constexpr Index kRowBuffer = 4 << 10, kColumnBuffer = 128 << 10;
// A smaller peak's factor would overflow.
constexpr float kLeastPeak = 0x1p-110f;

struct Job {
  const Quantizer& quantizer;
  const Source& from;
  Index depth;
  bool depth_major;
  std::int8_t* levels;
  float* scales;

  void Run(Index first, Index lines) const {
    float* const rotated = static_cast<float*>(ThreadScratch());
    const Index room = kScratchBytes / sizeof(float) / (depth_major ? PaddedDepth(lines) : lines);
    const Index step = room / kRotationSize * kRotationSize, stride = PaddedDepth(depth);
    const auto part = [&](Index at) {
      const Index length = std::min(step, depth - at);
      return depth_major ? Block{at, first, length, lines} : Block{first, at, lines, length};
    };

    Peak peaks[kMostLines];
    float factors[kMostLines];
    std::fill_n(peaks, PaddedDepth(lines), 0);
    std::fill_n(factors, PaddedDepth(lines), 0);
    for (Index at = 0; at < depth; at += step) quantizer.rotate(from, part(at), rotated, peaks);
    for (Index line = 0; line < lines; ++line) {
      float peak;
      std::memcpy(&peak, &peaks[line], sizeof peak);
      peak = peak < kLeastPeak ? kLeastPeak : peak;
      factors[line] = 127 / peak;
      scales[first + line] = peak * (1.0f / 127);
    }
    for (Index at = 0; at < depth; at += step) {
      if (depth > step) quantizer.rotate(from, part(at), rotated, peaks);  // It didn't all fit.
      quantizer.round(rotated, part(at), factors, levels + first * stride + at, stride);
    }
  }
};

}  // namespace

void Quantize(const Context& context, const Source& from, Index lines, Index depth, bool depth_major,
              std::int8_t* levels, float* scales) {
  const QuantizeKernels& kernels = *context.kernels.quantize;
  const Job job{depth_major ? kernels.columns : kernels.rows, from, depth, depth_major, levels, scales};
  const Index unit = depth_major ? kRotationSize : 1, buffer = depth_major ? kColumnBuffer : kRowBuffer;
  const Index step = std::clamp(buffer / PaddedDepth(depth + 1) / unit * unit, unit, kMostLines);
  const Index threads = UsefulThreads(context, kElementwiseCost * static_cast<double>(lines * depth));
  const Index groups = CeilDiv(lines, step), tasks = std::min(groups, threads * kTasksPerThread);
  ParallelFor(context, threads, tasks, [&](Index task) {
    for (Index group = groups * task / tasks; group < groups * (task + 1) / tasks; ++group) {
      job.Run(group * step, std::min(step, lines - group * step));
    }
  });
}

}  // namespace jaxops
