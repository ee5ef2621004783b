// The first pass of the backward, which turns each row's output and its cotangent into a few numbers.
#include <algorithm>
#include <cmath>

#include "cpu/attention/head.h"

namespace jaxops {
namespace {

constexpr Index kBlockRows = 192;

float SlopeOfCap(const Kernels& kernels, const Attention& job, const QueryHead& head, Index query,
                 Index key) {
  const Source queries = head.Queries(job.query, job.size, job.compute), keys = head.Keys(job.key, job.size);
  const float product = kernels.attention->dot(From(queries.values, query * queries.stride),
                                               From(keys.values, key * keys.stride), job.compute, job.size);
  const float tanh = std::tanh(product * job.scale / job.cap);
  return 1 - tanh * tanh;
}

}  // namespace

std::vector<RowTerms> MeasureRows(const Context& context, const Attention& job,
                                  const AttentionGradients& arrays) {
  const Kernels& kernels = context.kernels;
  const Index size = job.value_size, blocks = CeilDiv(job.queries, kBlockRows);
  std::vector<RowTerms> all(job.batch * job.heads * job.queries);
  ParallelFor(context, AttentionThreads(context, job), job.batch * job.heads * blocks, [&](Index task) {
    const Index index = task / blocks, first = task % blocks * kBlockRows;
    const QueryHead head(kernels, job, index / job.heads, index % job.heads);
    const Source values = head.Keys(job.value, size);
    const Index end = std::min(first + kBlockRows, job.queries);
    for (Index row = first; row < end; ++row) {
      const Index at = head.statistic(row), start = head.QueryStart(size) + row * job.heads * size;
      if (row + kRowsAhead < end) {
        for (const Input array : {arrays.out, arrays.remainder, arrays.dout}) {
          PrefetchRow(From(array, start), kRowsAhead, job.heads * size, size);
        }
        PrefetchRow(values.values, arrays.pivot[at + kRowsAhead], values.stride, size);
      }
      RowTerms& terms = all[at];
      terms.largest = arrays.largest[at], terms.log_sum = arrays.log_sum[at];
      terms.pivot = arrays.pivot[at] < job.keys ? static_cast<std::int32_t>(arrays.pivot[at]) : -1;
      terms.pivot_slope =
          job.cap != 0 && terms.pivot >= 0 ? SlopeOfCap(kernels, job, head, row, terms.pivot) : 1;
      kernels.attention->measure({From(arrays.out, start), From(arrays.remainder, start),
                                  From(arrays.dout, start), arrays.unit[at], FactorDType(kernels, job)},
                                 values, size, job.keep_scale, terms);
    }
  });
  return all;
}

}  // namespace jaxops
