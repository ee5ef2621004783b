// The scores' gradient is weight * (dout . value - dout . out). Where `out` is large beside the spread of the
// values, as when one key has most of the weight, that difference cancels and would be mostly the rounding of
// `out`. Such rows go through the forward again.
#include <algorithm>

#include "cpu/attention/head.h"

namespace jaxops {
namespace {

constexpr Index kBlockRows = 192;
constexpr float kLargeOut =
    0.25f;  // Of its square. Below this, its rounding adds less than a gradient's own.

}  // namespace

std::vector<float> DotsWithOut(const Context& context, const Attention& job, Input out, Input dout) {
  const Kernels& kernels = context.kernels;
  const Index size = job.value_size, group = job.heads / job.key_heads,
              threads = AttentionThreads(context, job);
  const bool is_rounded = out.dtype != DType::kF32;
  std::vector<float> spreads(is_rounded ? job.batch * job.key_heads : 0);
  ParallelFor(context, threads, spreads.size(), [&](Index index) {
    const QueryHead head(kernels, job, index / job.key_heads, index % job.key_heads * group);
    spreads[index] = kernels.attention->spread(head.Keys(job.value, size), job.keys, size);
  });

  std::vector<float> along(job.batch * job.heads * job.queries);
  const Index blocks = CeilDiv(job.queries, kBlockRows);
  ParallelFor(context, threads, job.batch * job.heads * blocks, [&](Index task) {
    const Index index = task / blocks, first = (blocks - 1 - task % blocks) * kBlockRows;
    const Index rows = std::min(kBlockRows, job.queries - first);
    const QueryHead head(kernels, job, index / job.heads, index % job.heads);
    float squares = 0;
    for (Index row = first; row < first + rows; ++row) {
      const Index at = head.QueryStart(size) + row * job.heads * size;
      along[head.statistic(row)] =
          kernels.attention->dot(From(dout, at), DoutDType(kernels, job), From(out, at), size);
      if (is_rounded) squares += kernels.attention->dot(From(out, at), DType::kF32, From(out, at), size);
    }
    if (!is_rounded || squares <= kLargeOut * static_cast<float>(rows) * spreads[index / group]) return;
    AttendBlock(kernels, job, {{}, nullptr, nullptr, nullptr, along.data(), dout}, head, first, rows);
  });
  return along;
}

}  // namespace jaxops
