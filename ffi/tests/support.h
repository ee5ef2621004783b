// Arrays, oracles and checks for the C++ tests. The oracles use doubles and libm, and none of cpu/.
#pragma once

#include <cmath>
#include <cstring>
#include <random>
#include <string>
#include <vector>

#include "cpu/parallel.h"

namespace jaxops::test {

inline constexpr DType kDTypes[] = {DType::kF16, DType::kBF16, DType::kF32};
inline constexpr Activation kActivations[] = {
    Activation::kIdentity, Activation::kRelu, Activation::kSquaredRelu, Activation::kSigmoid,
    Activation::kSilu,     Activation::kGelu, Activation::kGeluTanh};

void Check(bool passed, const std::string& what);

// Runs each scheduled helper on a thread of its own.
void WithThreads(const Kernels& kernels, Index threads, const std::function<void(const Context&)>& body);

void TestAttention(const Kernels& kernels);
void TestConvolutions(const Kernels& kernels);
void TestCrossEntropy(const Kernels& kernels);
void TestElementwise(const Kernels& kernels);
void TestGroupNorms(const Kernels& kernels);
void TestGroups(const Kernels& kernels);
void TestLevels(const Kernels& kernels);
void TestLinear(const Kernels& kernels);
void TestPacked(const Kernels& kernels);
void TestPairs(const Kernels& kernels);
void TestNorms(const Kernels& kernels);
void TestScheduling(const Kernels& kernels);
void TestTiles(const Kernels& kernels);
void TestVectorCode(const Kernels& kernels);

struct Format {
  int fraction_bits, bias;
};

inline Format FormatOf(DType dtype) {
  return dtype == DType::kF16 ? Format{10, 15} : dtype == DType::kBF16 ? Format{7, 127} : Format{23, 127};
}

inline double Ulp(double x, DType dtype) {
  const Format format = FormatOf(dtype);
  return std::ldexp(1.0, std::max(std::ilogb(x), 1 - format.bias) - format.fraction_bits);
}

inline double Rounded(double x, DType dtype) {
  if (x == 0 || !std::isfinite(x)) return x;
  const double ulp = Ulp(x, dtype), rounded = std::nearbyint(x / ulp) * ulp;
  return std::fabs(rounded) < std::ldexp(2.0, FormatOf(dtype).bias) ? rounded : x * INFINITY;
}

inline double Decode(std::uint16_t bits, DType dtype) {
  const Format format = FormatOf(dtype);
  const int one = 1 << format.fraction_bits, exponent = (bits & 0x7FFF) / one, fraction = bits % one;
  const double size = exponent == 2 * format.bias + 1
                          ? (fraction ? NAN : INFINITY)
                          : std::ldexp(exponent ? one + fraction : fraction,
                                       std::max(exponent, 1) - format.bias - format.fraction_bits);
  return bits >> 15 ? -size : size;
}

// Allocated to the byte, so that the address sanitizer sees any overrun.
struct Array {
  DType dtype;
  std::vector<float> floats;
  std::vector<std::uint16_t> halves;

  // Filled with NaN, so that an element left unwritten shows.
  Array(Index size, DType dtype)
      : dtype(dtype),
        floats(dtype == DType::kF32 ? size : 0, NAN),
        halves(dtype == DType::kF32 ? 0 : size, 0xFFFF) {}

  // Either sign, with sizes in [1/16, 1).
  Array(Index size, DType dtype, std::mt19937& random) : Array(size, dtype) {
    const Format format = FormatOf(dtype);
    for (float& x : floats)
      x = std::uniform_real_distribution<float>(0.0625f, 1)(random) * (random() % 2 ? 1 : -1);
    for (auto& x : halves) {
      x = (((format.bias - 4) << format.fraction_bits) + random() % (4 << format.fraction_bits)) |
          random() % 2 << 15;
    }
  }

  Index size() const { return floats.size() + halves.size(); }
  double operator[](Index i) const { return dtype == DType::kF32 ? floats[i] : Decode(halves[i], dtype); }
  Output out() { return {dtype == DType::kF32 ? static_cast<void*>(floats.data()) : halves.data(), dtype}; }
  Input in() { return {out().data, dtype}; }

  bool SameBits(const Array& other) const {
    return halves == other.halves && (floats.empty() || !std::memcmp(floats.data(), other.floats.data(),
                                                                     floats.size() * sizeof(float)));
  }
};

// The results must be close to `exact`, and have the same bits on any number of threads.
void CheckAtAnyThreadCount(const Kernels& kernels, const std::string& what,
                           const std::vector<std::vector<double>>& exact,
                           const std::function<std::vector<Array>(const Context&)>& run);

struct Exact {
  double value, slope;
};

inline Exact Activate(Activation activation, double x) {
  if (std::isnan(x) && activation != Activation::kIdentity) return {x, x};
  const auto sigmoid = [](double u) { return 1 / (1 + std::exp(-u)); };
  // x * F(x), from F and its derivative.
  const auto gate = [x](double cdf, double density) {
    return std::isinf(x) ? Exact{x > 0 ? x : 0, x > 0 ? 1.0 : 0} : Exact{x * cdf, cdf + x * density};
  };
  switch (activation) {
    case Activation::kIdentity: return {x, 1};
    case Activation::kRelu: return x > 0 ? Exact{x, 1} : Exact{0, 0};
    case Activation::kSquaredRelu: return x > 0 ? Exact{x * x, 2 * x} : Exact{0, 0};
    case Activation::kSigmoid: return {sigmoid(x), sigmoid(x) * sigmoid(-x)};
    case Activation::kSilu: return gate(sigmoid(x), sigmoid(x) * sigmoid(-x));
    case Activation::kGelu:
      return gate(std::erfc(-x / std::sqrt(2)) / 2, std::exp(-x * x / 2) / std::sqrt(2 * M_PI));
    case Activation::kSaved: return {x, std::abs(x) > 13 ? 1 + (x - std::copysign(14.0, x)) / 256 : x / 16};
    case Activation::kGeluTanh: break;
  }
  const double scale = 2 * std::sqrt(2 / M_PI), u = scale * (x + 0.044715 * x * x * x);
  return gate(sigmoid(u), sigmoid(u) * sigmoid(-u) * scale * (1 + 3 * 0.044715 * x * x));
}

}  // namespace jaxops::test
