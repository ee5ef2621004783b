#include "cpu/cross_entropy/cross_entropy.h"

#include <algorithm>
#include <cmath>

#include "cpu/cross_entropy/chunk.h"

namespace jaxops {
namespace {

struct Coefficients {
  double lse, picked, mean, square, largest;

  Coefficients(const CrossEntropy& job, Index token)
      : lse(job.per_lse ? job.per_lse[token] : 0),
        picked(job.per_picked ? job.per_picked[token] : 0),
        mean(job.per_mean ? job.per_mean[token] : 0),
        square(job.per_square ? job.per_square[token] : 0),
        largest(job.per_largest ? job.per_largest[token] : 0) {}

  bool AreZero() const { return lse == 0 && picked == 0 && mean == 0 && square == 0 && largest == 0; }
};

template <typename T>
void Clear(T* array, Index count) {
  if (array) std::fill_n(array, count, T{});
}

template <typename T, typename Value>
void Write(T* array, Index token, Value value) {
  if (array) array[token] = static_cast<T>(value);
}

// A logit of -inf does no harm where it doesn't count.
double Term(double coefficient, double statistic) { return coefficient == 0 ? 0 : coefficient * statistic; }

// Writes a token's results, and returns what its gradient needs.
Slopes Finish(const CrossEntropy& job, Index token, const Tally& tally) {
  const Coefficients per(job, token);
  const double log_sum = std::log(tally.exponentials), lse = tally.largest + log_sum;
  const double mean = tally.total / static_cast<double>(job.n);
  const double loss = Term(per.lse, log_sum) +
                      Term(per.picked, static_cast<double>(tally.picked) - tally.largest) +
                      Term(per.mean, mean) + Term(per.largest, tally.largest) + Term(per.square, lse * lse);
  Write(job.loss, token, loss);
  Write(job.largest, token, tally.largest);
  Write(job.log_sum, token, log_sum);
  Write(job.picked, token, tally.picked);
  Write(job.mean, token, mean);
  Write(job.argmax, token, std::max<Index>(tally.argmax, 0));
  const double softmax =
      tally.exponentials == 0 ? 0 : (per.lse + 2 * Term(per.square, lse)) / tally.exponentials;
  return {tally.largest, static_cast<float>(softmax), static_cast<float>(per.picked),
          static_cast<float>(per.mean / static_cast<double>(job.n))};
}

void RunTokens(const Context& context, const CrossEntropy& job, const std::vector<Index>& tokens,
               bool with_gradients) {
  const Index count = static_cast<Index>(tokens.size()), chunks = CeilDiv(count, job.chunk_rows);
  if (count == 0) return;
  const Index rows = std::min(job.chunk_rows, RoundUp(CeilDiv(count, chunks), kMaxTileRows));
  for (Index first = 0; first < count; first += rows) {
    const Chunk chunk(context, job, &tokens[first], std::min(rows, count - first));
    std::vector<Slopes> slopes;
    for (const Tally& tally : chunk.Forward(with_gradients)) {
      slopes.push_back(Finish(job, tokens[first + slopes.size()], tally));
    }
    if (with_gradients) chunk.Backward(slopes, first == 0);
  }
}

}  // namespace

void RunCrossEntropy(const Context& context, const CrossEntropy& job) {
  const bool has_gradients = job.dx || job.dw || job.dbias;
  const bool has_statistics = job.largest || job.log_sum || job.picked || job.mean || job.argmax;
  std::vector<Index> differentiated, measured;
  for (Index token = 0; token < job.m; ++token) {
    const bool is_wanted = !job.is_wanted || job.is_wanted[token];
    const bool counts = is_wanted && !Coefficients(job, token).AreZero();
    if (counts && has_gradients) {
      differentiated.push_back(token);
      continue;
    }
    if (counts || (is_wanted && has_statistics)) measured.push_back(token);
    if (job.dx) Clear(job.dx + token * job.k, job.k);
  }
  for (float* array : {job.loss, job.largest, job.log_sum, job.picked, job.mean}) Clear(array, job.m);
  Clear(job.argmax, job.m);
  if (differentiated.empty()) {
    Clear(job.dw, job.k * job.n);
    Clear(job.dbias, job.n);
  }
  RunTokens(context, job, differentiated, true);
  RunTokens(context, job, measured, false);
}

}  // namespace jaxops
