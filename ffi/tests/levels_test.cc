// Rounding to int8 against a Hadamard matrix in doubles, and products of levels against sums in int64.
#include <bitset>

#include "cpu/product/product.h"
#include "cpu/quantize/quantize.h"
#include "tests/support.h"

namespace jaxops::test {
namespace {

double Sign(Index bits) { return std::bitset<6>(bits).count() % 2 ? -1 : 1; }

void TestRounding(const Kernels& kernels, unsigned seed, Index lines, Index depth, bool depth_major) {
  std::mt19937 random(seed);
  const DType compute = kDTypes[random() % 3];
  Array x(lines * depth, kDTypes[random() % 3], random);
  const Index width = PaddedDepth(depth),
              spoiled = x.dtype == DType::kF32 && x.size() ? random() % lines : -1;
  const auto at = [&](Index line, Index i) { return depth_major ? i * lines + line : line * depth + i; };
  if (spoiled >= 0) x.floats[at(spoiled, random() % depth)] = seed % 2 ? NAN : -INFINITY;
  std::vector<std::int8_t> levels(lines * width);
  std::vector<float> scales(lines);
  WithThreads(kernels, 3, [&](const Context& context) {
    const Source from{x.in(), depth_major ? lines : depth, compute, Activation::kIdentity, {}};
    Quantize(context, from, lines, depth, depth_major, levels.data(), scales.data());
  });

  bool right = spoiled < 0 || !std::isfinite(scales[spoiled]);
  for (Index line = 0; line < lines; ++line) {
    int highest = depth ? 0 : 127;
    for (Index i = 0; i < width && line != spoiled; ++i) {
      highest = std::max(highest, std::abs(levels[line * width + i]));
      if (width > 1000 && i % 97) continue;
      double exact = 0;
      for (Index j = i / 64 * 64; j < std::min(depth, i / 64 * 64 + 64); ++j) {
        exact += Rounded(x[at(line, j)], compute) * Sign(j & 7 & j >> 3) * Sign(i & j) / 8;
      }
      right &= std::fabs(levels[line * width + i] - exact / scales[line]) <= 0.5001;
    }
    right &= line == spoiled || highest == 127;
  }
  Check(right, "levels, seed " + std::to_string(seed));
}

void TestProduct(const Kernels& kernels, unsigned seed, Index m, Index k, Index n, bool is_extreme = false) {
  std::mt19937 random(seed);
  std::vector<std::int8_t> levels[] = {std::vector<std::int8_t>(m * k), std::vector<std::int8_t>(n * k)};
  std::vector<float> scales[] = {std::vector<float>(m), std::vector<float>(n)};
  Operand operands[2];
  for (int side : {0, 1}) {
    for (auto& level : levels[side])
      level = is_extreme ? 127 - 254 * side : static_cast<int>(random() % 255) - 127;
    for (float& scale : scales[side]) scale = std::ldexp(1.0f, -static_cast<int>(random() % 4));
    operands[side].source.values = {levels[side].data(), DType::kI8};
    operands[side].source.stride = k;
    operands[side].scales = scales[side].data();
  }
  for (Index threads : {1, 3}) {
    Array out(m * n, DType::kF32);
    WithThreads(kernels, threads, [&](const Context& context) {
      const Sink sink{out.out(), n, {}, {}, Activation::kIdentity, {}};
      Multiply(context, {{m, n, k, operands[0], operands[1], sink, DType::kI8}});
    });
    bool exact = true;
    for (Index i = 0; i < m * n; ++i) {
      std::int64_t sum = 0;
      for (Index j = 0; j < k; ++j) sum += levels[0][i / n * k + j] * levels[1][i % n * k + j];
      // Slices of the extreme sum are rounded to float32 before they are added.
      const double error = out[i] / scales[0][i / n] / scales[1][i % n] - sum;
      exact &= std::fabs(error) <= (is_extreme ? -2e-7 * sum : 0);
    }
    Check(exact, "a product of levels, seed " + std::to_string(seed));
  }
}

}  // namespace

void TestLevels(const Kernels& kernels) {
  const Index edges[] = {0, 1, 3, 7, 13, 32, 63, 64, 70, 130};
  std::mt19937 random(0);
  const auto edge = [&] { return edges[random() % std::size(edges)]; };
  unsigned seed = 0;
  for (; seed < 40; ++seed) {
    TestRounding(kernels, seed, edge(), edge(), seed % 4 < 2);
    TestProduct(kernels, seed, edge(), edge(), edge());
  }
  TestRounding(kernels, seed++, 300, 20, true);
  // Deeper than scratch memory holds.
  TestRounding(kernels, seed++, 3, 17000, true);
  TestRounding(kernels, seed++, 1, 1050000, false);
  TestProduct(kernels, seed++, 14, 1100, 290);
  TestProduct(kernels, seed++, 5, 9000, 33);
  TestProduct(kernels, seed++, 1, 9000000, 1, true);
}

}  // namespace jaxops::test
