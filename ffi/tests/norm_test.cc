// The norms, each way, against scalar loops.
#include "cpu/norm/norm.h"

#include "tests/support.h"

namespace jaxops::test {
namespace {

std::mt19937 random;

bool Toss() { return random() % 2; }

struct Problem {
  bool centres;
  Index rows, cols;
  Array x, residual, scale, bias, dout, dsum;  // Those of size 0 are absent.
  float epsilon, offset;
};

enum Result { kOut, kSum, kDx, kDresidual, kDscale, kDbias, kResults };

std::vector<std::vector<double>> ExactResults(const Problem& p) {
  std::vector<std::vector<double>> exact(kResults);
  for (int i = 0; i < kResults; ++i) exact[i].resize(i < kDscale ? p.rows * p.cols : p.cols);
  const auto at = [](const Array& array, Index i) { return array.size() ? array[i] : 0; };
  std::vector<double> x(p.cols), gain(p.cols, 1);
  for (Index col = 0; col < p.scale.size(); ++col) gain[col] = p.offset + p.scale[col];
  for (Index start = 0; start < p.rows * p.cols; start += p.cols) {
    double mean = 0, variance = 0, shared = 0, along = 0;
    for (Index col = 0; col < p.cols; ++col) {
      x[col] = exact[kSum][start + col] = p.x[start + col] + at(p.residual, start + col);
      if (p.centres) mean += x[col] / p.cols;
    }
    for (double value : x) variance += (value - mean) * (value - mean) / p.cols;
    const double deviation = std::sqrt(variance + p.epsilon);
    for (Index col = 0; col < p.cols; ++col) {
      const double dout = p.dout[start + col];
      x[col] = (x[col] - mean) / deviation;
      exact[kOut][start + col] = x[col] * gain[col] + at(p.bias, col);
      exact[kDscale][col] += dout * x[col], exact[kDbias][col] += dout;
      along += dout * gain[col] * x[col] / p.cols;
      if (p.centres) shared += dout * gain[col] / p.cols;
    }
    for (Index col = 0, i = start; col < p.cols; ++col, ++i) {
      exact[kDx][i] = (p.dout[i] * gain[col] - shared - along * x[col]) / deviation + at(p.dsum, i);
    }
  }
  exact[kDresidual] = exact[kDx];
  return exact;
}

// With `level`, x is float32 and lies around that value.
void TestNorm(const Kernels& kernels, bool centres, Index rows, Index cols, float level = 0) {
  const bool is_uniform = Toss();  // Then it takes the loops for bfloat16.
  const auto dtype = [&] { return is_uniform ? DType::kBF16 : kDTypes[random() % 3]; };
  const auto maybe = [&](Index size) { return Array(Toss() ? size : 0, dtype(), random); };
  const Index size = rows * cols;
  Problem p{centres,
            rows,
            cols,
            {size, level ? DType::kF32 : dtype(), random},
            maybe(level ? 0 : size),
            maybe(cols),
            maybe(cols),
            {size, dtype(), random},
            maybe(size),
            0.01f,
            Toss() ? 1.0f : 0.0f};
  for (float& x : p.x.floats) x += level;

  std::vector<std::vector<double>> exact = ExactResults(p);
  std::vector<Array> blank;
  for (std::vector<double>& each : exact) {
    if (random() % 4 == 0) each.clear();  // Nobody asked for it.
    blank.emplace_back(each.size(), level ? DType::kF32 : dtype());
  }
  const std::string what = (centres ? "layer norm " : "rms norm ") + std::to_string(rows) + "x" +
                           std::to_string(cols) + " around " + std::to_string(level);
  CheckAtAnyThreadCount(kernels, what, exact, [&](const Context& context) {
    std::vector<Array> r = blank;
    std::vector<float> mean(rows), rstd(rows);
    const NormRows input{centres, rows, cols, p.x.in(), p.residual.in()};
    const Gain gain{p.scale.in(), p.offset};
    RunNormForward(context, {input, p.epsilon, r[kOut].out(), r[kSum].out(), mean.data(), rstd.data()}, gain,
                   p.bias.in());
    RunNormBackward(
        context,
        {input, p.dout.in(), p.dsum.in(), mean.data(), rstd.data(), r[kDx].out(), r[kDresidual].out()}, gain,
        r[kDscale].out(), r[kDbias].out());
    return r;
  });
}

}  // namespace

void TestNorms(const Kernels& kernels) {
  random.seed(0);
  for (bool centres : {false, true}) {
    for (Index rows : {0, 1, 3, 70}) {
      for (Index cols : {0, 1, 2, 7, 32, 33, 64, 127, 300}) TestNorm(kernels, centres, rows, cols);
    }
    // Large enough for several threads.
    TestNorm(kernels, centres, 9001, 17);
    TestNorm(kernels, centres, 250, 576);
    TestNorm(kernels, centres, 35, 4200);
  }
  for (Index cols : {5, 64, 333, 9000}) TestNorm(kernels, true, 3, cols, 1e5f);
}

}  // namespace jaxops::test
