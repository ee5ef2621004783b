#include "cpu/attention/attention.h"

#include <algorithm>
#include <cfloat>

#include "tests/support.h"

namespace jaxops::test {
namespace {

struct Case {
  Index batch, queries, keys, heads, key_heads, size, value_size;
  DType dtype;
  Index lower, upper;
  bool has_everything;  // A shared bias, a mask, segments, lengths, a cap and dropped weights.
  float fill;
  bool has_large_mean = false;
};

class Problem {
 public:
  explicit Problem(const Case& c)
      : c_(c),
        query_(c.batch * c.queries * c.heads * c.size, c.dtype, random_),
        key_(c.batch * c.keys * c.key_heads * c.size, c.dtype, random_),
        value_(c.batch * c.keys * c.key_heads * c.value_size, c.dtype, random_),
        dout_(c.batch * c.queries * c.heads * c.value_size, c.dtype, random_),
        bias_(c.queries * c.keys, DType::kF32, random_),
        shared_(c.batch),
        query_lengths_(c.batch, c.queries),
        key_lengths_(c.batch, c.keys) {
    job_.batch = c.batch, job_.queries = c.queries, job_.keys = c.keys;
    job_.heads = c.heads, job_.key_heads = c.key_heads, job_.size = c.size, job_.value_size = c.value_size;
    job_.compute = c.dtype, job_.scale = 2 / std::sqrt(static_cast<float>(c.size)), job_.fill = c.fill;
    job_.lower = c.lower, job_.upper = c.upper;
    job_.query = query_.in(), job_.key = key_.in(), job_.value = value_.in();
    for (float& each : value_.floats) each += 3 * c.has_large_mean;
    if (!c.has_everything) return;
    for (Index i = 0; i < bias_.size(); ++i)
      mask_.push_back(random_() % 8 != 0), keep_.push_back(random_() % 4 != 0);
    for (Index i = 0; i < c.batch * c.queries; ++i) query_segments_.push_back(i % c.queries * 2 / c.queries);
    for (Index i = 0; i < c.batch * c.keys; ++i) key_segments_.push_back(i % c.keys * 2 / c.keys);
    query_lengths_[0] = c.queries * 3 / 4, key_lengths_.back() = c.keys / 3;
    job_.bias = bias_.in(), job_.mask = mask_.data(), job_.keep = keep_.data();
    job_.bias_layout = job_.mask_layout = job_.keep_layout = {shared_.data(), 1, 1, c.queries, c.keys};
    job_.query_segments = query_segments_.data(), job_.key_segments = key_segments_.data();
    job_.query_lengths = query_lengths_.data(), job_.key_lengths = key_lengths_.data();
    job_.cap = 1.5f, job_.keep_scale = 1.25f;
  }

  // out, dquery, dkey, dvalue and dbias.
  std::vector<std::vector<double>> Exact() const {
    std::vector<std::vector<double>> exact;
    for (const Array* like : {&dout_, &query_, &key_, &value_}) exact.emplace_back(like->size());
    exact.emplace_back(c_.has_everything * bias_.size());
    for (Index b = 0; b < c_.batch; ++b) {
      for (Index t = 0; t < query_lengths_[b]; ++t) {
        for (Index n = 0; n < c_.heads; ++n) AddRow(b, t, n, exact);
      }
    }
    return exact;
  }

  std::vector<Array> Run(const Context& context) {
    std::vector<Array> results;
    for (const Array* like : {&dout_, &query_, &key_, &value_})
      results.emplace_back(like->size(), DType::kF32);
    results.emplace_back(c_.has_everything * bias_.size(), DType::kF32);
    const Index rows = c_.batch * c_.heads * c_.queries;
    std::vector<float> largest(rows), log_sum(rows), units(rows),
        sums(rows * RoundUp(c_.size, kMaxWidth), NAN);
    std::vector<std::uint32_t> pivots(rows);
    RunAttention(context, job_, {results[0].out(), {}});
    // The backward must do as well from a rounded output and its remainder.
    Array rounded(dout_.size(), DType::kBF16), remainder(dout_.size(), DType::kF16);
    RunAttention(context, job_,
                 {rounded.out(), remainder.out(), nullptr, largest.data(), log_sum.data(), units.data(),
                  pivots.data()});
    RunAttentionBackward(
        context, job_,
        {rounded.in(), remainder.in(), dout_.in(), largest.data(), log_sum.data(), units.data(),
         pivots.data(), results[1].out(), results[2].out(), results[3].out(),
         c_.has_everything ? results[4].floats.data() : nullptr, job_.bias_layout, sums.data()});
    return results;
  }

 private:
  bool Sees(Index b, Index t, Index s) const {
    if (s - t < c_.lower || s - t > c_.upper || s >= key_lengths_[b]) return false;
    return !c_.has_everything ||
           (mask_[t * c_.keys + s] && query_segments_[b * c_.queries + t] == key_segments_[b * c_.keys + s]);
  }

  void AddRow(Index b, Index t, Index n, std::vector<std::vector<double>>& exact) const {
    const Index row = (b * c_.queries + t) * c_.heads + n, h = c_.size, hv = c_.value_size;
    const auto key_row = [&](Index s) {
      return (b * c_.keys + s) * c_.key_heads + n * c_.key_heads / c_.heads;
    };
    const auto kept = [&](Index s) {
      return c_.has_everything ? keep_[t * c_.keys + s] * job_.keep_scale : 1.0;
    };
    std::vector<double> weight(c_.keys), slope(c_.keys, 1), dweight(c_.keys);
    for (Index s = 0; s < c_.keys; ++s) {
      double score = 0;
      for (Index i = 0; i < h; ++i) score += job_.scale * query_[row * h + i] * key_[key_row(s) * h + i];
      if (c_.has_everything) {
        const double tanh = std::tanh(score / job_.cap);
        score = job_.cap * tanh + bias_[t * c_.keys + s], slope[s] = 1 - tanh * tanh;
      }
      weight[s] = Sees(b, t, s) ? score : c_.fill;
      for (Index i = 0; i < hv; ++i)
        dweight[s] += kept(s) * dout_[row * hv + i] * value_[key_row(s) * hv + i];
    }
    const double largest = *std::max_element(weight.begin(), weight.end());
    double total = 0, along = 0;
    for (double& each : weight) total += each = std::exp(each - largest);
    for (Index s = 0; s < c_.keys; ++s) along += (weight[s] /= total) * dweight[s];
    for (Index s = 0; s < c_.keys; ++s) {
      if (weight[s] == 0) continue;
      const double dscore = Sees(b, t, s) * weight[s] * (dweight[s] - along),
                   dproduct = dscore * slope[s] * job_.scale;
      for (Index i = 0; i < hv; ++i) {
        exact[0][row * hv + i] += weight[s] * kept(s) * value_[key_row(s) * hv + i];
        exact[3][key_row(s) * hv + i] += weight[s] * kept(s) * dout_[row * hv + i];
      }
      for (Index i = 0; i < h; ++i) {
        exact[1][row * h + i] += dproduct * key_[key_row(s) * h + i];
        exact[2][key_row(s) * h + i] += dproduct * query_[row * h + i];
      }
      if (c_.has_everything) exact[4][t * c_.keys + s] += dscore;
    }
  }

  const Case c_;
  std::mt19937 random_{7};
  Array query_, key_, value_, dout_, bias_;
  std::vector<std::uint8_t> mask_, keep_;
  std::vector<std::uint32_t> shared_, query_lengths_, key_lengths_, query_segments_, key_segments_;
  Attention job_;
};

void TestCase(const Kernels& kernels, const Case& c) {
  Problem problem(c);
  auto exact = problem.Exact();
  const std::string what = "attention of " + std::to_string(c.queries) + " to " + std::to_string(c.keys);
  // Pairs round the weights. So they are held to a norm, and then to their own bits on other thread counts.
  if (kernels.pairs && c.dtype == DType::kBF16) {
    WithThreads(kernels, 1, [&](const Context& context) {
      const std::vector<Array> results = problem.Run(context);
      for (std::size_t i = 0; i < exact.size(); ++i) {
        double error = 0, size = 0;
        for (Index j = 0; j < results[i].size(); ++j) {
          error += std::pow(results[i][j] - exact[i][j], 2), size += std::pow(exact[i][j], 2);
          exact[i][j] = results[i][j];
        }
        Check(std::sqrt(error) <= 3e-3 * std::sqrt(size), what + " in pairs, result " + std::to_string(i));
      }
    });
  }
  CheckAtAnyThreadCount(kernels, what, exact, [&](const Context& context) { return problem.Run(context); });
}

}  // namespace

void TestAttention(const Kernels& kernels) {
  constexpr Index kAll = INT32_MAX;
  const Case cases[] = {{1, 1, 1, 1, 1, 1, 1, DType::kF32, -kAll, kAll, false, -FLT_MAX},
                        {1, 401, 401, 1, 1, 3, 2, DType::kBF16, -kAll, 0, false, -INFINITY},
                        {2, 101, 135, 4, 2, 3, 5, DType::kBF16, -90, 70, true, -FLT_MAX},
                        {1, 9, 1801, 1, 1, 2, 33, DType::kF16, 0, 300, false, -1},
                        {1, 130, 7, 2, 1, 5, 3, DType::kF32, -20, 3, true, -1e9f},
                        {1, 200, 40, 2, 1, 4, 35, DType::kF32, -kAll, 0, false, -FLT_MAX, true},
                        {1, 5, 33, 1, 1, 531, 519, DType::kBF16, -kAll, kAll, false, -FLT_MAX},
                        {1, 2, 3, 1, 1, 7000, 9, DType::kF32, -kAll, kAll, false, -FLT_MAX}};
  for (const Case& each : cases) TestCase(kernels, each);
}

}  // namespace jaxops::test
