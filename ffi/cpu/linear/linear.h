// activation(x @ w + bias) and its gradients, as fused products.
#pragma once

#include "cpu/product/maker.h"
#include "cpu/product/product.h"

namespace jaxops {

// x is [m, k] and w is [k, n], each stored transposed if so marked. Both are rounded to `compute`.
struct Linear {
  Index m = 0, k = 0, n = 0;
  Input x, w;
  bool transpose_x = false, transpose_w = false;
  DType compute = DType::kF32;
  Activation activation = Activation::kIdentity;
  // If present, w is the matrix that starts at this row of it.
  const Maker* w_maker = nullptr;
  Index w_row = 0;
};

// `bias` and `preactivation` may be absent. `saves_slope` is as in a Sink.
void LinearForward(const Context& context, const Linear& linear, Input bias, Output out, Output preactivation,
                   bool saves_slope = false);

// A gradient that is absent is not computed. A sum that is present is added to its gradient.
struct LinearGradients {
  Output x, w, bias;
  Input w_sum, bias_sum;
};

// dz = dout * activation'(preactivation) exists only as float32 blocks in the packing buffers.
void LinearBackward(const Context& context, const Linear& linear, Input dout, Input preactivation,
                    const LinearGradients& gradients);

// The parts of those two, for a caller that runs several layers at once.
Product ForwardProduct(const Linear& linear, const Sink& sink);
void AddBackwardProducts(const Linear& linear, Input dout, Input preactivation,
                         const LinearGradients& gradients, std::vector<Product>& products);

}  // namespace jaxops
