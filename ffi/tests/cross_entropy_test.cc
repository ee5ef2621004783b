#include "cpu/cross_entropy/cross_entropy.h"

#include <algorithm>

#include "tests/support.h"

namespace jaxops::test {
namespace {

struct Case {
  Index m, k, n, chunk_rows, slices;
  DType dtype;
  bool transpose_w;
  float cap;
};

void TestCase(const Kernels& kernels, const Case& c) {
  std::mt19937 random(7);
  Array x(c.m * c.k, c.dtype, random), w(c.k * c.n, c.dtype, random), bias(c.n, DType::kF32, random);
  std::vector<Array> per;
  for (int i = 0; i < 5; ++i) per.emplace_back(c.m, DType::kF32, random);
  std::vector<std::uint32_t> labels, is_wanted;
  for (Index t = 0; t < c.m; ++t) {
    labels.push_back(t == 0 ? c.n - 1 : t == 1 ? -1 : random() % c.n);
    is_wanted.push_back(t % 5 != 3);
    for (Array& each : per) each.floats[t] *= t % 7 != 2;
  }

  const float scale = 0.25f;
  const auto weight = [&](Index i, Index v) { return c.transpose_w ? v * c.k + i : i * c.n + v; };
  std::vector<double> loss(c.m), log_sum(c.m), argmax(c.m), dx(c.m * c.k), dw(c.k * c.n), dbias(c.n);
  std::vector<double> xs(x.size()), ws(w.size()), z(c.n), slope(c.n);
  for (Index i = 0; i < x.size(); ++i) xs[i] = x[i];
  for (Index i = 0; i < w.size(); ++i) ws[i] = w[i];
  for (Index t = 0; t < c.m; ++t) {
    if (!is_wanted[t]) continue;
    double sum = 0, mean = 0;
    for (Index v = 0; v < c.n; ++v) {
      double u = bias[v];
      for (Index i = 0; i < c.k; ++i) u += xs[t * c.k + i] * ws[weight(i, v)];
      z[v] = c.cap ? c.cap * std::tanh(scale * u) : scale * u;
      slope[v] = c.cap ? c.cap * scale / std::pow(std::cosh(scale * u), 2) : scale;
      sum += std::exp(z[v]), mean += z[v] / c.n;
    }
    const double lse = std::log(sum), picked = labels[t] < c.n ? z[labels[t]] : 0;
    argmax[t] = std::max_element(z.begin(), z.end()) - z.begin();
    log_sum[t] = lse - z[argmax[t]];
    const double largest = z[argmax[t]];
    loss[t] = per[0][t] * (lse - largest) + per[1][t] * (picked - largest) + per[2][t] * (mean - largest) +
              per[3][t] * lse * lse + per[4][t] * largest;
    for (Index v = 0; v < c.n; ++v) {
      const double du = slope[v] * ((per[0][t] + 2 * per[3][t] * lse) * std::exp(z[v] - lse) +
                                    per[1][t] * (v == labels[t]) + per[2][t] / c.n);
      dbias[v] += du;
      for (Index i = 0; i < c.k; ++i)
        dx[t * c.k + i] += du * ws[weight(i, v)], dw[weight(i, v)] += du * xs[t * c.k + i];
    }
  }

  // Pairs round the logits' gradient. So only their other results are as close as float32's.
  const bool rounds = kernels.pairs && c.dtype == DType::kBF16;
  std::vector<std::vector<double>> exact{loss, log_sum, argmax, dbias, dx, dw};
  const auto run = [&](const Context& context) {
    std::vector<Array> results;
    for (const auto& each : exact) results.emplace_back(each.size(), DType::kF32);
    std::vector<float> logits(c.chunk_rows * RoundUp(c.n, kMaxBlockWidth)),
        partial(c.slices * c.chunk_rows * c.k);
    std::vector<std::uint32_t> largest_at(c.m);
    const auto data = [](Array& array) { return array.floats.data(); };
    RunCrossEntropy(context, {c.m,
                              c.k,
                              c.n,
                              c.transpose_w,
                              c.dtype,
                              x.in(),
                              w.in(),
                              {bias.in(), scale, c.cap},
                              labels.data(),
                              is_wanted.data(),
                              data(per[0]),
                              data(per[1]),
                              data(per[2]),
                              data(per[3]),
                              data(per[4]),
                              data(results[0]),
                              nullptr,
                              data(results[1]),
                              nullptr,
                              nullptr,
                              largest_at.data(),
                              data(results[4]),
                              data(results[5]),
                              data(results[3]),
                              c.chunk_rows,
                              c.slices,
                              logits.data(),
                              partial.data()});
    std::copy(largest_at.begin(), largest_at.end(), data(results[2]));
    for (int i = 4; rounds && i < 6; ++i) {
      double error = 0, size = 0;
      for (Index j = 0; j < results[i].size(); ++j) {
        error += std::pow(results[i][j] - exact[i][j], 2), size += std::pow(exact[i][j], 2);
      }
      Check(std::sqrt(error) <= 3e-3 * std::sqrt(size), "a cross-entropy's gradient in pairs");
    }
    return results;
  };
  CheckAtAnyThreadCount(kernels, "cross-entropy over " + std::to_string(c.n),
                        {exact.begin(), exact.end() - 2 * rounds}, run);
}

}  // namespace

void TestCrossEntropy(const Kernels& kernels) {
  const Case cases[] = {{1, 1, 1, 1, 1, DType::kF32, false, 0},
                        {5, 0, 7, 2, 1, DType::kF32, true, 0},
                        {30, 19, 300, 12, 2, DType::kBF16, true, 3},
                        {17, 8, 2100, 256, 3, DType::kBF16, false, 0},
                        {9, 790, 130, 5, 2, DType::kF16, false, 20},
                        {9, 790, 40, 9, 4, DType::kBF16, true, 0},
                        {6, 3, 33000, 6, 7, DType::kF32, true, 0.75f},
                        {400, 5, 33, 256, 1, DType::kF32, false, 0},
                        {530, 3, 520, kMaxChunkRows, 1, DType::kBF16, true, 0}};
  for (const Case& each : cases) TestCase(kernels, each);
}

}  // namespace jaxops::test
