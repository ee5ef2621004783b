// Tests the kernels without Python or XLA, so that they can run under sanitizers and emulators.
#include <algorithm>
#include <cstdio>
#include <thread>

#include "cpu/isa.h"
#include "tests/support.h"

namespace jaxops::wide {
extern const Kernels kKernels;
}
namespace jaxops::wide_pairs {
extern const Microkernel kPairs;
}

namespace jaxops::wide_quads {
extern const Microkernel kQuads;
}

namespace jaxops::test {

int passes = 0, failures = 0;

void Check(bool passed, const std::string& what) {
  ++(passed ? passes : failures);
  if (!passed && failures <= 20) std::printf("FAILED: %s\n", what.c_str());
}

void WithThreads(const Kernels& kernels, Index threads, const std::function<void(const Context&)>& body) {
  std::vector<std::thread> helpers;
  body({kernels, threads, [&](std::function<void()> task) { helpers.emplace_back(std::move(task)); }});
  for (std::thread& helper : helpers) helper.join();
}

// Half a unit in the last place, plus float32's share of the array's scale.
static bool Close(const Array& got, const std::vector<double>& exact) {
  double largest = 1;
  for (double x : exact) largest = std::max(largest, std::fabs(x));
  for (Index i = 0; i < static_cast<Index>(exact.size()); ++i) {
    if (!(std::fabs(got[i] - exact[i]) <= Ulp(exact[i], got.dtype) / 2 + 1e-5 * largest)) return false;
  }
  return true;
}

void CheckAtAnyThreadCount(const Kernels& kernels, const std::string& what,
                           const std::vector<std::vector<double>>& exact,
                           const std::function<std::vector<Array>(const Context&)>& run) {
  std::vector<Array> first;
  for (Index threads : {1, 3, 64}) {
    WithThreads(kernels, threads, [&](const Context& context) {
      const std::vector<Array> results = run(context);
      if (first.empty()) first = results;
      for (std::size_t i = 0; i < exact.size(); ++i) {
        Check(threads == 1 ? Close(results[i], exact[i]) : results[i].SameBits(first[i]),
              what + ", result " + std::to_string(i) + ", on " + std::to_string(threads) + " threads");
      }
    });
  }
}

}  // namespace jaxops::test

// With arguments, tests only the instruction sets that they name.
int main(int argc, char** argv) {
  using namespace jaxops;
  std::vector<const Kernels*> all = AvailableKernels();
  Kernels paired = wide::kKernels;
  paired.name = "wide_pairs", paired.pairs = &wide_pairs::kPairs, paired.levels = &wide_quads::kQuads;
  all.insert(all.end(), {&wide::kKernels, &paired});
  const std::vector<std::string> names(argv + 1, argv + argc);
  std::size_t tested = 0;
  for (const Kernels* kernels : all) {
    if (!names.empty() && std::find(names.begin(), names.end(), kernels->name) == names.end()) continue;
    std::printf("testing %s\n", kernels->name);
    ++tested;
    test::TestTiles(*kernels);
    test::TestAttention(*kernels);
    test::TestCrossEntropy(*kernels);
    test::TestGroups(*kernels);
    test::TestConvolutions(*kernels);
    test::TestLevels(*kernels);
    test::TestPacked(*kernels);
    if (kernels->pairs) test::TestPairs(*kernels);
    if (kernels == &paired) continue;  // The rest of it is `wide`.
    test::TestVectorCode(*kernels);
    test::TestElementwise(*kernels);
    test::TestLinear(*kernels);
    test::TestGroupNorms(*kernels);
    test::TestNorms(*kernels);
    test::TestScheduling(*kernels);
  }
  test::Check(tested >= names.size(), "a named instruction set is not available");
  std::printf("%d passed, %d failed\n", test::passes, test::failures);
  return test::failures != 0;
}
