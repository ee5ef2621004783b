// Attention in tiles that stay in cache. jaxops/ops/attention/stages.py says what the arrays mean.
#pragma once

#include "cpu/attention/kernels.h"
#include "cpu/parallel.h"

namespace jaxops {

// How an array that broadcasts to [batch, heads, queries, keys] is laid out.
struct Broadcast {
  const std::uint32_t* examples = nullptr;  // Its own index for each of the batch.
  Index batch = 1, heads = 1, queries = 1, keys = 1;

  Index row_step() const { return queries > 1 ? keys : 0; }
  Index At(Index example, Index head, Index query, Index key) const {
    return (examples[example] * heads + (heads > 1 ? head : 0)) * queries * keys + query * row_step() +
           (keys > 1 ? key : 0);
  }
};

// Any pointer may be null, for an array that is absent.
struct Attention {
  Index batch = 0, queries = 0, keys = 0, heads = 0, key_heads = 0, size = 0, value_size = 0;
  DType compute = DType::kF32;
  float scale = 1, cap = 0, fill = 0, keep_scale = 1;
  Masking masking = Masking::kReplaces;
  // A query sees the keys that are from `lower` to `upper` places after it.
  Index lower = INT32_MIN, upper = INT32_MAX;

  Input query, key, value, bias;
  const std::uint8_t *mask = nullptr, *keep = nullptr;
  Broadcast bias_layout, mask_layout, keep_layout;
  const std::uint32_t *first_query = nullptr, *query_lengths = nullptr, *key_lengths = nullptr;
  const std::uint32_t *query_segments = nullptr, *key_segments = nullptr;
  const std::uint32_t *dropout_key = nullptr, *dropout_rows = nullptr;
  std::uint32_t dropout_threshold = 0;
};

// The statistics are [batch, heads, queries].
struct AttentionResults {
  Output out, remainder;
  float *lse = nullptr, *largest = nullptr, *log_sum = nullptr, *unit = nullptr;
  std::uint32_t* pivot = nullptr;
};

struct AttentionGradients {
  Input out, remainder, dout;
  const float *largest = nullptr, *log_sum = nullptr, *unit = nullptr;
  const std::uint32_t* pivot = nullptr;  // One that is no key stands for none.
  Output dquery, dkey, dvalue;
  float* dbias = nullptr;
  Broadcast dbias_layout;
  float* query_sums = nullptr;  // Scratch for dquery: [batch, heads, queries, size rounded up to kMaxWidth].
};

void RunAttention(const Context& context, const Attention& job, const AttentionResults& results);
void RunAttentionBackward(const Context& context, const Attention& job, const AttentionGradients& gradients);

}  // namespace jaxops
