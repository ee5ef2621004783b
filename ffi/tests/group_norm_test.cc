// Batch and group norms, against their formulas in doubles.
#include "cpu/group_norm/group_norm.h"

#include "tests/support.h"

namespace jaxops::test {
namespace {

void TestOne(const Kernels& kernels, unsigned seed, Index examples, Index rows, Index groups, Index size) {
  std::mt19937 random(seed);
  const DType dtype = kDTypes[seed % 3];
  const Activation activation = seed % 2 ? Activation::kSilu : Activation::kIdentity;
  const Index channels = groups * size, count = rows * size, total = examples * rows * channels;
  Array x(total, dtype, random), residual(total, DType::kF32, random), dout(total, dtype, random);
  Array scale(channels, DType::kF32, random), bias(channels, DType::kF32, random);
  std::vector<std::vector<double>> exact(3, std::vector<double>(total));
  exact.resize(5, std::vector<double>(channels));
  for (Index group = 0; group < examples * groups; ++group) {
    const auto at = [&](Index i) {
      return (group / groups * rows + i / size) * channels + group % groups * size + i % size;
    };
    double mean = 0, variance = 0, shared = 0, along = 0;
    for (Index i = 0; i < count; ++i) mean += x[at(i)] / count;
    for (Index i = 0; i < count; ++i) variance += std::pow(x[at(i)] - mean, 2) / count;
    const double rstd = 1 / std::sqrt(variance + 0.125);
    for (Index i = 0; i < count; ++i) {
      const Index j = at(i), channel = j % channels;
      const double unit = (x[j] - mean) * rstd;
      const Exact activated = Activate(activation, unit * scale[channel] + bias[channel] + residual[j]);
      const double g = exact[2][j] = dout[j] * activated.slope;
      exact[0][j] = activated.value, exact[3][channel] += g * unit, exact[4][channel] += g;
      shared += g * scale[channel] / count, along += g * scale[channel] * unit / count;
    }
    for (Index i = 0; i < count; ++i) {
      exact[1][at(i)] =
          (exact[2][at(i)] * scale[at(i) % channels] - shared - (x[at(i)] - mean) * rstd * along) * rstd;
    }
  }
  const GroupNorm norm{
      examples,           rows,   channels,  groups, x.in(), residual.in(), scale.floats.data(),
      bias.floats.data(), 0.125f, activation};
  CheckAtAnyThreadCount(kernels, "group norm " + std::to_string(seed), exact, [&](const Context& context) {
    std::vector<Array> results(3, {total, dtype});
    results.resize(5, {channels, DType::kF32});
    std::vector<float> mean(examples * groups), remainder = mean, variance = mean;
    GroupNormForward(context, norm, results[0].out(), {mean.data(), remainder.data(), variance.data()});
    GroupNormBackward(context, norm, {mean.data(), remainder.data(), variance.data()},
                      {dout.in(),
                       {},
                       nullptr,
                       nullptr,
                       results[1].out(),
                       results[2].out(),
                       results[3].floats.data(),
                       results[4].floats.data()});
    return results;
  });
}

}  // namespace

void TestGroupNorms(const Kernels& kernels) {
  std::mt19937 random(0);
  unsigned seed = 0;
  for (; seed < 30; ++seed)
    TestOne(kernels, seed, 1 + random() % 3, 1 + random() % 16, 1 + random() % 12, 1 + random() % 5);
  TestOne(kernels, seed++, 1, 11004, 24, 1);  // Several slices.
}

}  // namespace jaxops::test
