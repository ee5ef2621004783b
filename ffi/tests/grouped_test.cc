// Groups of rows against a triple loop, with bounds that are right, and with some that make no sense.
#include "cpu/linear/grouped.h"

#include <algorithm>

#include "tests/support.h"

namespace jaxops::test {
namespace {

using Bounds = std::vector<std::uint32_t>;

// `owners` has each row's group, or -1.
void TestOne(const Kernels& kernels, const Bounds& starts, const Bounds& ends, const std::vector<int>& owners,
             unsigned seed) {
  std::mt19937 random(seed);
  const Index m = owners.size(), count = starts.size(), k = 1 + random() % 70, n = 1 + random() % 70;
  const DType dtype = kDTypes[seed % 3];
  const bool transposed = seed % 2;
  Array x(m * k, dtype, random), w(count * k * n, dtype, random), dout(m * n, dtype, random);
  std::vector<std::vector<double>> exact{std::vector<double>(m * n), std::vector<double>(m * k),
                                         std::vector<double>(w.size())};
  for (Index row = 0; row < m; ++row) {
    for (Index i = 0; i < k * n && owners[row] >= 0; ++i) {
      const Index j = i / n, c = i % n, at = owners[row] * k * n + (transposed ? c * k + j : i);
      exact[0][row * n + c] += x[row * k + j] * w[at];
      exact[1][row * k + j] += dout[row * n + c] * w[at];
      exact[2][at] += x[row * k + j] * dout[row * n + c];
    }
  }
  const Groups groups{{m, k, n, x.in(), w.in(), false, transposed, dtype}, count, starts.data(), ends.data()};
  CheckAtAnyThreadCount(kernels, "groups " + std::to_string(seed), exact, [&](const Context& context) {
    std::vector<Array> results{{m * n, dtype}, {m * k, dtype}, {w.size(), DType::kF32}};
    GroupedForward(context, groups, results[0].out());
    GroupedBackward(context, groups, dout.in(), results[1].out(), results[2].out());
    return results;
  });
}

}  // namespace

void TestGroups(const Kernels& kernels) {
  for (unsigned seed = 0; seed < 12; ++seed) {
    std::mt19937 random(seed);
    Bounds starts, ends;
    std::vector<int> owners(random() % 3, -1);
    for (int group = 0; group < 7; ++group) {
      starts.push_back(owners.size());
      owners.resize(owners.size() + (random() % 3 ? random() % 20 : random() % 2 * 150), group);
      ends.push_back(owners.size());
    }
    owners.resize(owners.size() + random() % 3, -1);
    TestOne(kernels, starts, ends, owners, seed);
  }
  TestOne(kernels, {1, 0, 4, 3, ~0u}, {3, 4, 2, ~0u, 0}, {-1, 0, 0, 1, 3, 3}, 12);
}

}  // namespace jaxops::test
