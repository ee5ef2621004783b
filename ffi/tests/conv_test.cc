// Convolutions of random geometries, against a loop over every pair of an output and a tap.
#include "cpu/conv/conv.h"

#include "tests/support.h"

namespace jaxops::test {
namespace {

// Calls visit(input pixel, output pixel, tap).
template <typename Visit>
void ForEachPair(const Windows& windows, Visit visit, int axis = 0, Index input = 0, Index output = 0,
                 Index tap = 0) {
  const Window& window = windows[axis];
  for (Index o = 0; o < window.outputs; ++o) {
    for (Index t = 0; t < window.taps; ++t) {
      const Index place = o * window.stride + t * window.dilation - window.padding,
                  i = place / window.spacing;
      if (place < 0 || place % window.spacing || i >= window.inputs) continue;
      const Index from = input * window.inputs + i, to = output * window.outputs + o,
                  through = tap * window.taps + t;
      axis + 1 < kImageAxes ? ForEachPair(windows, visit, axis + 1, from, to, through)
                            : visit(from, to, through);
    }
  }
}

void TestOne(const Kernels& kernels, unsigned seed, Conv conv) {
  std::mt19937 random(seed);
  const DType dtype = conv.compute = seed % 2 ? DType::kBF16 : kDTypes[random() % 3];
  Index pixels_in = 1, pixels_out = 1;
  for (const Window& window : conv.windows) pixels_in *= window.inputs, pixels_out *= window.outputs;
  const Index k = conv.groups * conv.inputs, n = conv.groups * conv.outputs;
  Array x(pixels_in * k, dtype, random), w(conv.taps() * conv.inputs * n, DType::kF32, random);
  Array dz(pixels_out * n, dtype, random), bias(n, DType::kF32, random);
  std::vector<double> xs(x.size()), ws(w.size()), dzs(dz.size());
  for (Index i = 0; i < x.size(); ++i) xs[i] = x[i];
  for (Index i = 0; i < w.size(); ++i) ws[i] = Rounded(w[i], dtype);
  for (Index i = 0; i < dz.size(); ++i) dzs[i] = dz[i];
  std::vector<std::vector<double>> exact{std::vector<double>(dz.size()), std::vector<double>(x.size()),
                                         std::vector<double>(w.size())};
  for (Index i = 0; i < dz.size(); ++i) exact[0][i] = bias[i % n];
  ForEachPair(conv.windows, [&](Index from, Index to, Index tap) {
    for (Index col = 0; col < n; ++col) {
      for (Index i = 0; i < conv.inputs; ++i) {
        const Index in = from * k + col / conv.outputs * conv.inputs + i,
                    weight = (tap * conv.inputs + i) * n + col;
        exact[0][to * n + col] += xs[in] * ws[weight];
        exact[1][in] += dzs[to * n + col] * ws[weight];
        exact[2][weight] += xs[in] * dzs[to * n + col];
      }
    }
  });
  CheckAtAnyThreadCount(kernels, "convolution " + std::to_string(seed), exact, [&](const Context& context) {
    std::vector<Array> results{{dz.size(), dtype}, {x.size(), dtype}, {w.size(), DType::kF32}};
    ConvForward(context, conv, x.in(), w.in(),
                {results[0].out(), n, bias.in(), {}, Activation::kIdentity, {}});
    ConvInputGradient(context, conv, dz.in(), w.in(), results[1].out());
    ConvKernelGradient(context, conv, x.in(), dz.in(), results[2].out());
    return results;
  });
}

void TestPool(const Kernels& kernels, std::mt19937& random, Windows windows, Index channels) {
  Index inputs = channels, outputs = channels;
  for (Window& window : windows) window.spacing = 1, inputs *= window.inputs, outputs *= window.outputs;
  Array x(inputs, DType::kF32, random), dout(outputs, DType::kF32, random);
  std::vector<Index> winners(outputs, -1);
  ForEachPair(windows, [&](Index from, Index to, Index) {
    for (Index i = 0; i < channels; ++i) {
      Index& winner = winners[to * channels + i];
      if (winner < 0 || x[from * channels + i] > x[winner]) winner = from * channels + i;
    }
  });
  std::vector<std::vector<double>> exact{std::vector<double>(inputs)};
  for (Index i = 0; i < outputs; ++i) {
    if (winners[i] >= 0) exact[0][winners[i]] += dout[i];
  }
  CheckAtAnyThreadCount(kernels, "max pool", exact, [&](const Context& context) {
    std::vector<Array> results{{inputs, DType::kF32}};
    MaxPoolGradient(context, windows, channels, static_cast<const float*>(x.in().data),
                    static_cast<const float*>(dout.in().data), static_cast<float*>(results[0].out().data));
    return results;
  });
}

Conv Drawn(std::mt19937& random) {
  const auto one_of = [&](std::initializer_list<Index> values) {
    return values.begin()[random() % values.size()];
  };
  Conv conv;
  conv.windows[0].inputs = conv.windows[0].outputs = one_of({1, 2, 3});
  for (int axis = one_of({1, 2, 2, 3}); axis < kImageAxes; ++axis) {
    conv.windows[axis] = {one_of({1, 4, 7}),     one_of({1, 3, 6}), one_of({1, 2, 3}),   one_of({1, 1, 2, 3}),
                          one_of({-1, 0, 1, 4}), one_of({1, 1, 2}), one_of({1, 1, 2, 3})};
  }
  const bool is_depthwise = random() % 4 == 0;
  conv.groups = is_depthwise ? one_of({2, 16, 70}) : one_of({1, 1, 3});
  conv.inputs = is_depthwise ? 1 : one_of({1, 3, 8, 33});
  conv.outputs = is_depthwise ? 1 : one_of({1, 5, 16, 40, 67});
  return conv;
}

}  // namespace

void TestConvolutions(const Kernels& kernels) {
  std::mt19937 random(0);
  unsigned seed = 0;
  for (; seed < 80; ++seed) TestOne(kernels, seed, Drawn(random));
  for (Index channels = 1; channels < 140; channels += 11)
    TestPool(kernels, random, Drawn(random).windows, channels);
  // Several boxes, slices and tasks of channels, and pixels with padding between them.
  const Window three{3, 3}, one{}, wide{45, 45, 3, 1, 1}, small{2, 2, 3, 1, 1};
  for (const Conv& conv : {Conv{{three, one, wide, wide}, 1, 2, 3}, Conv{{three, one, wide, wide}, 3, 1, 1},
                           Conv{{three, one, one, small}, 1, 256, 260},
                           Conv{{one, one, one, {9000, 9000, 2, 1, 0, 700}}, 1, 3, 2}}) {
    for (int repeat = 0; repeat < 2; ++repeat) TestOne(kernels, seed++, conv);
  }
}

}  // namespace jaxops::test
