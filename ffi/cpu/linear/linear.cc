#include "cpu/linear/linear.h"

#include <utility>

namespace jaxops {
namespace {

Source Rounded(Input values, Index stride, DType compute) {
  Source source;
  source.values = values;
  source.stride = stride;
  source.round_to = compute;
  return source;
}

Source X(const Linear& linear) {
  return Rounded(linear.x, linear.transpose_x ? linear.m : linear.k, linear.compute);
}
Source W(const Linear& linear) {
  Source w = Rounded(linear.w, linear.transpose_w ? linear.k : linear.n, linear.compute);
  w.maker = linear.w_maker, w.origin_row = linear.w_row;
  return w;
}

Sink Into(Output result, Input addend = {}) {
  Sink sink;
  sink.result = result;
  sink.addend = addend;
  return sink;
}

// Completes a product whose result is stored either way round: (A B)^T = B^T A^T.
Product Stored(Product product, bool transposed) {
  if (transposed) {
    std::swap(product.rows, product.cols);
    std::swap(product.left, product.right);
  }
  product.sink.stride = product.cols;
  return product;
}

}  // namespace

Product ForwardProduct(const Linear& linear, const Sink& sink) {
  const Operand x{X(linear), linear.transpose_x, {}}, w{W(linear), !linear.transpose_w, {}};
  return {linear.m, linear.n, linear.k, x, w, sink, linear.compute};
}

void AddBackwardProducts(const Linear& linear, Input dout, Input preactivation,
                         const LinearGradients& gradients, std::vector<Product>& products) {
  const Source dz{dout, linear.n, DType::kF32, linear.activation, preactivation};
  if (gradients.x.data) {
    const Operand left{dz, false, {}}, right{W(linear), linear.transpose_w, {}};
    products.push_back(Stored({linear.m, linear.k, linear.n, left, right, Into(gradients.x), linear.compute},
                              linear.transpose_x));
  }
  if (gradients.w.data || gradients.bias.data) {
    // The bias gradient is summed while dz is packed. Alone, it is a product with no rows.
    const Operand left{X(linear), !linear.transpose_x, {}};
    const Operand right{dz, true, Into(gradients.bias, gradients.bias_sum)};
    const Index rows = gradients.w.data ? linear.k : 0;
    products.push_back(
        Stored({rows, linear.n, linear.m, left, right, Into(gradients.w, gradients.w_sum), linear.compute},
               gradients.w.data && linear.transpose_w));
  }
}

void LinearForward(const Context& context, const Linear& linear, Input bias, Output out, Output preactivation,
                   bool saves_slope) {
  const Sink sink{out, linear.n, bias, {}, linear.activation, preactivation, saves_slope};
  Multiply(context, {ForwardProduct(linear, sink)});
}

void LinearBackward(const Context& context, const Linear& linear, Input dout, Input preactivation,
                    const LinearGradients& gradients) {
  std::vector<Product> products;
  AddBackwardProducts(linear, dout, preactivation, gradients, products);
  Multiply(context, products);
}

}  // namespace jaxops
