// The linear layer against a triple loop, at any thread count, and when the pool or memory fails it.
#include "cpu/linear/linear.h"

#include <atomic>
#include <new>
#include <thread>

#include "cpu/product/tiling.h"
#include "tests/support.h"

std::atomic<bool> fail_allocations{false};

extern "C" void* __real_aligned_alloc(std::size_t alignment, std::size_t size);
extern "C" void* __wrap_aligned_alloc(std::size_t alignment, std::size_t size) {
  return fail_allocations ? nullptr : __real_aligned_alloc(alignment, size);
}

namespace jaxops::test {
namespace {

struct Sizes {
  Index m, k, n;
};

// A layer with random dtypes, layouts and options.
struct Problem {
  std::mt19937 random;
  Sizes s;
  Array x{s.m * s.k, AnyDType(), random}, w{s.k * s.n, AnyDType(), random}, bias{s.n, AnyDType(), random};
  Array dout{s.m * s.n, AnyDType(), random}, saved{s.m * s.n, AnyDType(), random};
  Array w_sum{s.k * s.n, AnyDType(), random}, bias_sum{s.n, AnyDType(), random};
  Linear linear{s.m, s.k, s.n, x.in(), w.in(), Coin(), Coin(), AnyDType(), kActivations[random() % 7]};
  bool has_bias = Coin(), accumulates = Coin();
  unsigned wanted = Coin() ? 7 : 1 + random() % 7;
  DType out_dtype = AnyDType();

  DType AnyDType() { return kDTypes[random() % 3]; }
  bool Coin() { return random() % 2; }
  Index XAt(Index i, Index j) const { return linear.transpose_x ? j * s.m + i : i * s.k + j; }
  Index WAt(Index j, Index c) const { return linear.transpose_w ? c * s.k + j : j * s.n + c; }

  // out, preactivation, dx, dw, dbias
  std::vector<Array> Run(const Context& context) {
    std::vector<Array> r{
        {s.m * s.n, out_dtype}, {s.m * s.n, out_dtype}, {x.size(), x.dtype}, w_sum, bias_sum};
    LinearForward(context, linear, has_bias ? bias.in() : Input{}, r[0].out(), r[1].out());
    const auto result = [&](int i) { return wanted >> (i - 2) & 1 ? r[i].out() : Output{}; };
    const auto sum = [&](int i) { return accumulates ? r[i].in() : Input{}; };
    LinearBackward(context, linear, dout.in(), saved.in(), {result(2), result(3), result(4), sum(3), sum(4)});
    return r;
  }

  double Dz(Index at) const { return dout[at] * Activate(linear.activation, saved[at]).slope; }

  // Zeroes each dout whose dz could round either way in bfloat16, given float32's error in the slope.
  void AvoidNearTies() {
    for (Index at = 0; at < dout.size() && linear.activation != Activation::kIdentity; ++at) {
      if (Rounded(Dz(at) - 2e-6, DType::kBF16) == Rounded(Dz(at) + 2e-6, DType::kBF16)) continue;
      if (dout.dtype == DType::kF32) dout.floats[at] = 0;
      if (dout.dtype != DType::kF32) dout.halves[at] = 0;
    }
  }

  std::vector<std::vector<double>> Oracle(bool rounds_dz) const {
    const auto doubles = [](const Array& array, DType dtype, bool zeros = false) {
      std::vector<double> values(array.size());
      for (Index i = 0; i < array.size() && !zeros; ++i) values[i] = Rounded(array[i], dtype);
      return values;
    };
    const auto xs = doubles(x, linear.compute), ws = doubles(w, linear.compute);
    std::vector<double> out(s.m * s.n), z(s.m * s.n), dx(x.size());
    auto dw = doubles(w_sum, DType::kF32, !accumulates), dbias = doubles(bias_sum, DType::kF32, !accumulates);
    for (Index i = 0; i < s.m; ++i) {
      for (Index c = 0; c < s.n; ++c) {
        const Index at = i * s.n + c;
        const double dz = Dz(at), factor = rounds_dz ? Rounded(dz, DType::kBF16) : dz;
        z[at] = has_bias ? bias[c] : 0;
        for (Index j = 0; j < s.k; ++j) {
          z[at] += xs[XAt(i, j)] * ws[WAt(j, c)];
          dx[XAt(i, j)] += factor * ws[WAt(j, c)];
          dw[WAt(j, c)] += factor * xs[XAt(i, j)];
        }
        out[at] = Activate(linear.activation, z[at]).value;
        dbias[c] += dz;
      }
    }
    return {out, z, dx, dw, dbias};
  }
};

void TestProblem(const Kernels& kernels, unsigned seed, Sizes sizes, bool only_bfloat16 = false) {
  Problem problem{std::mt19937(seed), sizes};
  if (only_bfloat16) problem.linear.compute = DType::kBF16;
  const bool rounds = SelectMicrokernel(kernels, problem.linear.compute).operands != DType::kF32;
  if (rounds) problem.AvoidNearTies();
  auto exact = problem.Oracle(rounds);
  for (int i = 2; i < 5; ++i) {
    if (!(problem.wanted >> (i - 2) & 1)) exact[i].clear();
  }
  CheckAtAnyThreadCount(kernels, "linear, seed " + std::to_string(seed), exact,
                        [&](const Context& context) { return problem.Run(context); });
}

Sizes SmallSizes(std::mt19937& random) {
  const Index edges[] = {0, 1, 2, 3, 5, 6, 7, 12, 13, 15, 16, 17, 31, 32, 33, 70};
  const auto edge = [&] { return edges[random() % std::size(edges)]; };
  return {edge(), edge(), edge()};
}

}  // namespace

void TestLinear(const Kernels& kernels) {
  std::mt19937 random(0);
  unsigned seed = 0;
  for (; seed < 300; ++seed) TestProblem(kernels, seed, SmallSizes(random));
  // Several blocks, tiles and slices along each axis.
  for (Sizes sizes : {Sizes{2600, 9, 35}, {9, 2600, 35}, {35, 9, 4200}, {259, 70, 290}, {70, 290, 259}}) {
    for (int repeat = 0; repeat < 3; ++repeat) TestProblem(kernels, seed++, sizes);
  }
  TestProblem(kernels, seed, {1160, 258, 530});  // The largest tile that scratch memory holds.
}

void TestPairs(const Kernels& kernels) {
  std::mt19937 random(1);
  unsigned seed = 1000;
  for (; seed < 1200; ++seed) TestProblem(kernels, seed, SmallSizes(random), true);
  // Each axis is some product's depth: odd, and over several blocks and slices.
  for (Sizes sizes : {Sizes{4201, 9, 35}, {9, 4201, 35}, {35, 9, 4201}, {515, 65, 63}, {63, 513, 290}}) {
    for (int repeat = 0; repeat < 4; ++repeat) TestProblem(kernels, seed++, sizes, true);
  }
}

void TestScheduling(const Kernels& kernels) {
  Problem problem{std::mt19937(1), {300, 100, 200}};
  std::vector<Array> expected;
  WithThreads(kernels, 1, [&](const Context& context) { expected = problem.Run(context); });

  std::vector<std::function<void()>> late;
  const auto results = problem.Run({kernels, 8, [&](std::function<void()> task) { late.push_back(task); }});
  for (auto& task : late) task();
  Check(!late.empty() && results[0].SameBits(expected[0]),
        "a pool that starts no helper until the call is over");

  const Context cannot_schedule{kernels, 8, [](std::function<void()>) { throw std::bad_alloc(); }};
  Check(problem.Run(cannot_schedule)[0].SameBits(expected[0]), "a pool that fails to schedule");

  // A new thread has no scratch memory yet.
  std::thread([&] {
    bool reported = false;
    WithThreads(kernels, 4, [&](const Context& context) {
      fail_allocations = true;
      try {
        problem.Run(context);
      } catch (const std::bad_alloc&) {
        reported = true;
      }
      fail_allocations = false;
      Check(reported && problem.Run(context)[0].SameBits(expected[0]),
            "a failed allocation, then a good call");
    });
  }).join();

  for (Sizes s : {Sizes{2048, 768, 3072}, {8192, 128, 512}, {64, 4096, 4096}, {1000, 333, 777}}) {
    for (Sizes p : {s, Sizes{s.m, s.n, s.k}, {s.k, s.m, s.n}}) {
      Product product;
      product.rows = p.m, product.depth = p.k, product.cols = p.n;
      const Index tasks = PlanTiling(product, *kernels.floats, 64).tasks();
      Check(tasks >= 0.85 * static_cast<double>(RoundUp(tasks, 64)),
            "64 cores get " + std::to_string(tasks) + " tasks");
    }
  }
}

}  // namespace jaxops::test
