#include "cpu/linear/grouped.h"

#include <algorithm>
#include <cstring>

namespace jaxops {
namespace {

// Calls visit(the group's layer, its first row, its weight's first element). Rows of no group are zeroed in
// `rows`, whose rows have `width` elements.
template <typename Visit>
void ForEachGroup(const Groups& groups, Output rows, Index width, Visit visit) {
  const Linear& all = groups.linear;
  Index done = 0;
  const auto zero_until = [&](Index row) {
    if (rows.data && row > done)
      std::memset(From(rows, done * width).data, 0, Bytes(rows.dtype, (row - done) * width));
  };
  for (Index group = 0; group < groups.count; ++group) {
    const Index start = std::clamp<Index>(groups.starts[group], done, all.m);
    const Index end = std::clamp<Index>(groups.ends[group], start, all.m), matrix = group * all.k * all.n;
    zero_until(start);
    Linear own = all;
    own.m = end - start;
    own.x = From(all.x, start * all.k);
    own.w = From(all.w, matrix);
    own.w_row = group * (all.transpose_w ? all.n : all.k);
    visit(own, start, matrix);
    done = end;
  }
  zero_until(all.m);
}

}  // namespace

void GroupedForward(const Context& context, const Groups& groups, Output out) {
  std::vector<Product> products;
  ForEachGroup(groups, out, groups.linear.n, [&](const Linear& own, Index start, Index) {
    products.push_back(ForwardProduct(own, {From(out, start * own.n), own.n, {}, {}, own.activation, {}}));
  });
  Multiply(context, products);
}

void GroupedBackward(const Context& context, const Groups& groups, Input dout, Output dx, Output dw) {
  std::vector<Product> products;
  ForEachGroup(groups, dx, groups.linear.k, [&](const Linear& own, Index start, Index matrix) {
    const LinearGradients gradients{From(dx, start * own.k), From(dw, matrix), {}, {}, {}};
    AddBackwardProducts(own, From(dout, start * own.n), {}, gradients, products);
  });
  Multiply(context, products);
}

}  // namespace jaxops
