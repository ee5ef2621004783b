#include "cpu/narrow_rows.h"

#include <algorithm>
#include <numeric>

namespace jaxops {

NarrowRows::NarrowRows(const Kernels& kernels, const RowOperand& first, bool varies_by_row, Index rows,
                       Index cols)
    : first_(first), varies_by_row_(varies_by_row), rows_(rows), cols_(cols) {
  if (!shared() || !first.values.data) return;
  Source source;
  source.values = first.values;
  const Index count = varies_by_row ? rows : first.broadcast ? 1 : cols;
  kernels.pack(source, {0, 0, 1, count}, {values_, 0, kernels.tile_cols}, nullptr);
  if (varies_by_row) {
    // From the end, so that no value is overwritten before it is spread.
    for (Index row = rows; row--;) std::fill_n(values_ + row * cols, cols, float{values_[row]});
  } else {
    for (Index done = count; done < rows * cols; done *= 2)
      std::copy_n(values_, std::min(done, rows * cols - done), values_ + done);
  }
}

RowOperand NarrowRows::AsOneRow() {
  if (!shared()) return first_;
  RowOperand row;
  if (first_.values.data) row.values = {values_};
  if (first_.sums) row.gradient = {terms_};
  return row;
}

void NarrowRows::AddUpTerms() const {
  if (!shared() || !first_.sums) return;
  for (Index row = 0; row < rows_; ++row) {
    const float* terms = terms_ + row * cols_;
    if (first_.broadcast) {
      first_.sums[varies_by_row_ ? row : 0] += std::accumulate(terms, terms + cols_, 0.0f);
    } else {
      for (Index col = 0; col < cols_; ++col) first_.sums[col] += terms[col];
    }
  }
}

}  // namespace jaxops
