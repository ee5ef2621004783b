// Every 16-bit value through the conversions, activations and derivatives.
#include "cpu/linear/epilogue.h"
#include "tests/support.h"

namespace jaxops::test {
namespace {

constexpr Index kValues = 65536;

Array Apply(const Kernels& kernels, Source from, Index size, Activation activation, DType dtype) {
  Array result(size, dtype);
  Sink to;
  to.result = result.out();
  to.activation = activation;
  WithThreads(kernels, 1, [&](const Context& context) { Epilogue(context, 1, size, from, to, {}); });
  return result;
}

bool Same(double a, double b) { return a == b || (std::isnan(a) && std::isnan(b)); }

// `slope_at` is given for derivatives, which have an absolute bound near their roots.
void CheckElementwise(const Array& got, const std::vector<double>& exact, const Array* slope_at,
                      const std::string& what) {
  Index wrong = 0, inexact = 0;
  for (Index i = 0; i < got.size(); ++i) {
    const double rounded = Rounded(exact[i], got.dtype);
    if (Same(got[i], rounded) || (std::fabs(got[i]) < 0x1p-100 && std::fabs(rounded) < 0x1p-100)) continue;
    ++inexact;
    const double bound = got.dtype == DType::kF32 ? 3e-5 * std::fabs(rounded) : Ulp(rounded, got.dtype);
    const bool near_root = slope_at && (*slope_at)[i] > -1.4 && (*slope_at)[i] < -0.7;
    wrong += !(std::isfinite(rounded) && std::fabs(got[i] - rounded) <= bound + (near_root ? 2e-7 : 0));
  }
  Check(wrong == 0, what + ": " + std::to_string(wrong) + " out of bounds");
  if (got.dtype != DType::kF32)
    Check(inexact <= got.size() / 100, what + ": " + std::to_string(inexact) + " misrounded");
}

// Each value, the tie after it, and the floats on both sides of that tie.
void TestRounding(const Kernels& kernels, Array& values) {
  Array wide(4 * kValues, DType::kF32);
  for (Index i = 0; i < kValues; ++i) {
    const double x = values[i];
    const auto tie =
        static_cast<float>(std::isfinite(x) ? x + std::copysign(Ulp(x, values.dtype) / 2, x) : x);
    const float cases[] = {static_cast<float>(x), tie, std::nextafter(tie, 0.0f),
                           std::nextafter(tie, 2 * tie)};
    std::memcpy(&wide.floats[4 * i], cases, sizeof cases);
  }
  const std::uint32_t awkward_nans[] = {0x7F800001, 0x7FFFFFFF, 0xFFFFFFFF, 0xFF800001};
  std::memcpy(&wide.floats[4 * (kValues - 1)], awkward_nans, sizeof awkward_nans);

  Source from;
  from.values = wide.in();
  const Array stored = Apply(kernels, from, wide.size(), Activation::kIdentity, values.dtype);
  from.round_to = values.dtype;
  const Array packed = Apply(kernels, from, wide.size(), Activation::kIdentity, DType::kF32);
  Index wrong = 0;
  for (Index i = 0; i < wide.size(); ++i) {
    const double rounded = Rounded(wide[i], values.dtype);
    wrong += !Same(stored[i], rounded) + !Same(packed[i], rounded);
  }
  Check(wrong == 0, "rounding to nearest even: " + std::to_string(wrong) + " wrong");
}

}  // namespace

void TestVectorCode(const Kernels& kernels) {
  Array ones(kValues, DType::kF32);
  ones.floats.assign(kValues, 1);
  for (DType half : {DType::kF16, DType::kBF16}) {
    Array values(kValues, half);
    for (Index i = 0; i < kValues; ++i) values.halves[i] = static_cast<std::uint16_t>(i);
    TestRounding(kernels, values);

    for (Activation activation : kActivations) {
      std::vector<double> value(kValues), slope(kValues);
      for (Index i = 0; i < kValues; ++i) {
        const Exact exact = Activate(activation, std::fabs(values[i]) < 0x1p-126 ? 0 : values[i]);
        value[i] = activation == Activation::kIdentity ? values[i] : exact.value;
        slope[i] = exact.slope;
      }
      const std::string what = "activation " + std::to_string(static_cast<int>(activation));
      const Source x{values.in(), 0, DType::kF32, Activation::kIdentity, {}};
      const Source dz{ones.in(), 0, DType::kF32, activation, values.in()};
      for (DType dtype : {half, DType::kF32}) {
        CheckElementwise(Apply(kernels, x, kValues, activation, dtype), value, nullptr, what);
        CheckElementwise(Apply(kernels, dz, kValues, Activation::kIdentity, dtype), slope, &values,
                         what + "'s slope");
      }
    }
  }
}

}  // namespace jaxops::test
