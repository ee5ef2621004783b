// Layers on quantised weights, against a triple loop over the values that they stand for.
#include "cpu/packed/packed.h"

#include "cpu/linear/linear.h"
#include "tests/support.h"

namespace jaxops::test {
namespace {

void TestOne(const Kernels& kernels, unsigned seed, Index m, Index k, Index n) {
  std::mt19937 random(seed);
  const bool has_table = seed % 2, transpose_w = seed / 2 % 2, transpose_x = seed / 4 % 2;
  const DType dtype = kDTypes[seed % 3];
  const Index rows = transpose_w ? n : k, cols = transpose_w ? k : n, block = 2 + random() % 40 * 2;
  const Index height = CeilDiv(rows, has_table ? 2 : 1), blocks = CeilDiv(rows, block);
  std::vector<std::uint8_t> bytes(2 * height * cols);
  for (auto& byte : bytes) byte = random();
  Array scales(2 * blocks * cols, DType::kF32, random), table(16, DType::kF32, random);
  Array x(m * k, dtype, random), dout(m * n, dtype, random);
  // The second matrix of the stack.
  std::vector<double> w(k * n);
  for (Index i = 0; i < k * n; ++i) {
    const Index row = i / cols, col = i % cols,
                byte = bytes[(height + (has_table ? row / 2 : row)) * cols + col];
    const double unit = has_table ? table[byte >> row % 2 * 4 & 15] : static_cast<std::int8_t>(byte);
    w[i] = Rounded(Rounded(unit * scales[(blocks + row / block) * cols + col], DType::kF32), dtype);
  }
  std::vector<std::vector<double>> exact{std::vector<double>(m * n), std::vector<double>(m * k)};
  for (Index row = 0; row < m; ++row) {
    for (Index i = 0; i < k * n; ++i) {
      const Index j = i / n, c = i % n, at = transpose_x ? j * m + row : row * k + j;
      exact[0][row * n + c] += x[at] * w[transpose_w ? c * k + j : i];
      exact[1][at] += dout[row * n + c] * w[transpose_w ? c * k + j : i];
    }
  }
  const PackedStack stack(
      {bytes.data(), scales.floats.data(), has_table ? table.floats.data() : nullptr, cols, block}, rows);
  const Linear linear{m,      k,   n, x.in(), {}, transpose_x, transpose_w, dtype, Activation::kIdentity,
                      &stack, rows};
  CheckAtAnyThreadCount(kernels, "packed " + std::to_string(seed), exact, [&](const Context& context) {
    std::vector<Array> results{{m * n, dtype}, {m * k, dtype}};
    LinearForward(context, linear, {}, results[0].out(), {});
    LinearBackward(context, linear, dout.in(), {}, {results[1].out(), {}, {}, {}, {}});
    return results;
  });
  Array whole(2 * k * n, dtype);
  WithThreads(kernels, 3, [&](const Context& context) { stack.Unpack(context, 2, whole.out()); });
  bool same = true;
  for (Index i = 0; i < k * n; ++i) same &= whole[k * n + i] == w[i];
  Check(same, "unpacked " + std::to_string(seed));
}

}  // namespace

void TestPacked(const Kernels& kernels) {
  std::mt19937 random(0);
  unsigned seed = 0;
  for (; seed < 24; ++seed) TestOne(kernels, seed, 1 + random() % 20, 1 + random() % 90, 1 + random() % 90);
  for (; seed < 32; ++seed) TestOne(kernels, seed, 3, 531, 270);
}

}  // namespace jaxops::test
