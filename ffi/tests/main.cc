// Tests the kernels without Python or XLA, so that they can run under sanitizers and emulators.
#include <algorithm>
#include <cstdio>
#include <thread>

#include "cpu/isa.h"
#include "tests/support.h"

namespace jaxops::wide {
extern const Kernels kKernels;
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

}  // namespace jaxops::test

// With arguments, tests only the instruction sets that they name.
int main(int argc, char** argv) {
  using namespace jaxops;
  std::vector<const Kernels*> all = AvailableKernels();
  all.push_back(&wide::kKernels);
  const std::vector<std::string> names(argv + 1, argv + argc);
  std::size_t tested = 0;
  for (const Kernels* kernels : all) {
    if (!names.empty() && std::find(names.begin(), names.end(), kernels->name) == names.end()) continue;
    std::printf("testing %s\n", kernels->name);
    test::TestVectorCode(*kernels);
    test::TestLinear(*kernels);
    test::TestScheduling(*kernels);
    ++tested;
  }
  test::Check(tested >= names.size(), "a named instruction set is not available");
  std::printf("%d passed, %d failed\n", test::passes, test::failures);
  return test::failures != 0;
}
