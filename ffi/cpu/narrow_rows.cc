#include "cpu/narrow_rows.h"

#include <algorithm>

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

void NarrowRows::AddUpTerms() {
  if (!shared() || !first_.sums) return;
  if (varies_by_row_) {
    for (Index col = 0; col < cols_; ++col) {
      for (Index row = 0; row < rows_; ++row) first_.sums[row] += terms_[row * cols_ + col];
    }
    return;
  }
  // Folding the rows in half, again and again, keeps the loops long.
  for (Index rows = rows_; rows > 1; rows -= rows / 2) {
    const float* upper = terms_ + (rows - rows / 2) * cols_;
    for (Index i = 0; i < rows / 2 * cols_; ++i) terms_[i] += upper[i];
  }
  for (Index col = 0; col < cols_; ++col) first_.sums[first_.broadcast ? 0 : col] += terms_[col];
}

}  // namespace jaxops
