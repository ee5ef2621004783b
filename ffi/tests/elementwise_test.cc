// The gated activations, the arithmetic backward and dropout, against scalar loops.
#include "cpu/arithmetic/arithmetic.h"
#include "cpu/dropout/dropout.h"
#include "cpu/gated/gated.h"
#include "tests/support.h"

namespace jaxops::test {
namespace {

std::mt19937 random;

DType AnyDType() { return kDTypes[random() % 3]; }

void TestGlu(const Kernels& kernels, Index rows, Index cols) {
  const Activation activation = kActivations[1 + random() % 6];
  Array x(2 * rows * cols, AnyDType(), random), dout(rows * cols, AnyDType(), random);
  std::vector<double> out(dout.size()), dx(x.size());
  for (Index i = 0; i < dout.size(); ++i) {
    const Index up = i / cols * 2 * cols + i % cols, gate = up + cols;
    const Exact exact = Activate(activation, x[gate]);
    out[i] = exact.value * x[up], dx[up] = dout[i] * exact.value, dx[gate] = dout[i] * x[up] * exact.slope;
  }
  const DType dtype = AnyDType();
  CheckAtAnyThreadCount(kernels, "glu " + std::to_string(rows) + "x" + std::to_string(cols), {out, dx},
                        [&](const Context& context) {
                          std::vector<Array> r{{dout.size(), dtype}, {x.size(), dtype}};
                          RunGlu(context, {activation, rows, cols, x.in(), {}, r[0].out(), {}});
                          RunGlu(context, {activation, rows, cols, x.in(), dout.in(), {}, r[1].out()});
                          return r;
                        });
}

void TestArithmetic(const Kernels& kernels, const Shape& shape) {
  Shape shapes[2] = {shape, shape};
  Index size = 1, sizes[2] = {1, 1};
  std::string what = "arithmetic";
  for (std::size_t axis = 0; axis < shape.size(); ++axis) {
    if (const unsigned broadcast = random() % 3; broadcast < 2) shapes[broadcast][axis] = 1;
    size *= shape[axis], sizes[0] *= shapes[0][axis], sizes[1] *= shapes[1][axis];
    what += " " + std::to_string(shapes[0][axis]) + "/" + std::to_string(shapes[1][axis]);
  }
  const auto op = static_cast<Arithmetic>(random() % 4);
  Array x(sizes[0], AnyDType(), random), y(sizes[1], AnyDType(), random), dout(size, AnyDType(), random);
  std::vector<double> dx(x.size()), dy(y.size());
  for (Index i = 0; i < size; ++i) {
    Index at[2] = {0, 0}, stride[2] = {1, 1}, rest = i;
    for (std::size_t axis = shape.size(); axis--; rest /= shape[axis]) {
      for (int side : {0, 1})
        at[side] += rest % shape[axis] % shapes[side][axis] * stride[side],
            stride[side] *= shapes[side][axis];
    }
    const double a = x[at[0]], b = y[at[1]], slopes[4][2] = {{1, 1}, {1, -1}, {b, a}, {1 / b, -a / (b * b)}};
    dx[at[0]] += dout[i] * slopes[static_cast<int>(op)][0];
    dy[at[1]] += dout[i] * slopes[static_cast<int>(op)][1];
  }
  const DType dtype = size > 1000 ? DType::kF32 : AnyDType();  // A long sum could overflow float16.
  CheckAtAnyThreadCount(kernels, what, {dx, dy}, [&](const Context& context) {
    std::vector<Array> r{{x.size(), dtype}, {y.size(), dtype}};
    ArithmeticBackward(context, op, dout.in(), shape, {shapes[0], x.in(), r[0].out()},
                       {shapes[1], y.in(), r[1].out()});
    return r;
  });
}

std::uint64_t Threefry(std::uint32_t key0, std::uint32_t key1, std::uint32_t a, std::uint32_t b) {
  const std::uint32_t keys[] = {key0, key1, key0 ^ key1 ^ 0x1BD11BDA},
                      rotations[] = {13, 15, 26, 6, 17, 29, 16, 24};
  for (unsigned round = 0;; ++round) {
    if (round % 4 == 0) a += keys[round / 4 % 3], b += keys[(round / 4 + 1) % 3] + round / 4;
    if (round == 20) return std::uint64_t{b} << 32 | a;
    a += b;
    b = (b << rotations[round % 8] | b >> (32 - rotations[round % 8])) ^ a;
  }
}

void TestDropout(const Kernels& kernels, Index rows, Index cols, bool broadcast) {
  const auto word = [] { return static_cast<std::uint32_t>(random()); };
  const std::uint32_t settings[] = {word(), word(), word() / 2, word() % 65537, 0x3FC00000};
  std::vector<std::uint32_t> row_numbers(rows);
  for (auto& number : row_numbers) number = word();
  Array x(rows * cols, AnyDType(), random);
  std::vector<double> out(x.size());
  for (Index i = 0; i < x.size(); ++i) {
    const auto column = static_cast<std::uint32_t>(settings[2] + (broadcast ? 0 : i % cols));
    const std::uint64_t hash =
        Threefry(settings[0], settings[1], column / 128 * 32 + column % 32, row_numbers[i / cols]);
    out[i] = (hash >> (column / 32 % 4 * 16) & 0xFFFF) >= settings[3] ? 1.5 * x[i] : 0;
  }
  CheckAtAnyThreadCount(
      kernels, "dropout " + std::to_string(rows) + "x" + std::to_string(cols), {out},
      [&](const Context& context) {
        std::vector<Array> r{{x.size(), x.dtype}};
        RunDropout(context, {1, rows, cols, x.in(), r[0].out(), settings, row_numbers.data(), broadcast});
        return r;
      });
}

}  // namespace

void TestElementwise(const Kernels& kernels) {
  Check(Threefry(0x13198A2E, 0x03707344, 0x243F6A88, 0x85A308D3) == 0x483DF7A0C4923A9C,
        "the oracle's known answer");
  random.seed(0);
  for (Index rows : {1, 3, 601}) {
    for (Index cols : {0, 1, 2, 3, 8, 15, 32, 33, 63, 127, 129, 300}) {
      TestGlu(kernels, rows, cols);
      TestDropout(kernels, rows, cols, false);
      TestDropout(kernels, rows, cols, true);
    }
  }
  const Index edges[] = {0, 1, 2, 3, 7, 33};
  for (int repeat = 0; repeat < 200; ++repeat) {
    Shape shape(1 + random() % 4);
    for (Index& size : shape) size = edges[random() % 6];
    TestArithmetic(kernels, shape);
  }
  for (const Shape& shape : {Shape{150001},
                             {3000, 50},
                             {9000, 3},
                             {2000, 12},
                             {30, 5000},
                             {20, 21, 400},
                             {300, 2, 9, 33},
                             {600, 128},
                             {3, 300, 160},
                             {5, 20000}}) {
    for (int repeat = 0; repeat < 6; ++repeat) TestArithmetic(kernels, shape);
  }
}

}  // namespace jaxops::test
