#include "cpu/arithmetic/narrow_rows.h"

#include <algorithm>
#include <cstring>

namespace jaxops {
namespace {

typedef float Quad __attribute__((vector_size(16)));
typedef std::int32_t QuadBits __attribute__((vector_size(16)));

Quad LoadQuad(const float* p) {
  Quad quad;
  std::memcpy(&quad, p, sizeof quad);
  return quad;
}

// Reads up to 3 floats after the last row.
void AddRowSums(const float* terms, Index rows, Index cols, float* sums) {
  const Index last = (cols - 1) / 4 * 4;
  const QuadBits in_row = QuadBits{0, 1, 2, 3} < static_cast<std::int32_t>(cols - last);
  const auto lanes_of = [&](Index row) {
    Quad sum = (Quad)((QuadBits)LoadQuad(terms + row * cols + last) & in_row);
    for (Index col = 0; col < last; col += 4) sum += LoadQuad(terms + row * cols + col);
    return sum;
  };
  const auto pairwise = [](Quad a, Quad b) {
    return Quad{a[0], a[2], b[0], b[2]} + Quad{a[1], a[3], b[1], b[3]};
  };
  Index row = 0;
  for (; row + 4 <= rows; row += 4) {
    const Quad low = pairwise(lanes_of(row), lanes_of(row + 1));
    const Quad total = LoadQuad(sums + row) + pairwise(low, pairwise(lanes_of(row + 2), lanes_of(row + 3)));
    std::memcpy(sums + row, &total, sizeof total);
  }
  for (; row < rows; ++row) {
    const Quad lanes = lanes_of(row);
    sums[row] += (lanes[0] + lanes[1]) + (lanes[2] + lanes[3]);
  }
}

}  // namespace

NarrowRows::NarrowRows(const Kernels& kernels, const RowOperand& first, bool varies_by_row, Index rows,
                       Index cols)
    : first_(first), varies_by_row_(varies_by_row), rows_(rows), cols_(cols) {
  if (!shared() || !first.values.data) return;
  Source source;
  source.values = first.values;
  const Index count = varies_by_row ? rows : first.broadcast ? 1 : cols;
  float* widened = varies_by_row ? terms_ : values_;  // The terms come later.
  kernels.pack.plain(source, {0, 0, 1, count}, {widened, 0, kernels.tile_cols}, nullptr);
  if (varies_by_row) {
    RepeatEach(widened, rows, cols, values_);
  } else {
    RepeatAll(values_, count, rows * cols);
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
  if (varies_by_row_) return AddRowSums(terms_, rows_, cols_, first_.sums);
  // Folding the rows in half, again and again, keeps the loops long.
  for (Index rows = rows_; rows > 1; rows -= rows / 2) {
    const float* upper = terms_ + (rows - rows / 2) * cols_;
    for (Index i = 0; i < rows / 2 * cols_; ++i) terms_[i] += upper[i];
  }
  for (Index col = 0; col < cols_; ++col) first_.sums[first_.broadcast ? 0 : col] += terms_[col];
}

}  // namespace jaxops
