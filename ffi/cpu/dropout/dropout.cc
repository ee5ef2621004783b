#include "cpu/dropout/dropout.h"

#include <cstring>

#include "cpu/arrays.h"
#include "cpu/runs.h"

namespace jaxops {
namespace {

DropoutRow RowOf(const Dropout& d, Index row, Index col) {
  const std::uint32_t* settings = d.settings + row / d.rows * kDropoutSettings;
  const auto column = static_cast<std::uint32_t>(settings[2] + (d.broadcast_columns ? 0 : col));
  DropoutRow parameters{{settings[0], settings[1]}, d.row_numbers[row], column, settings[3], 0,
                        d.broadcast_columns};
  std::memcpy(&parameters.scale, settings + 4, sizeof(float));
  return parameters;
}

void RunNarrowDropout(const Context& context, const Dropout& d) {
  ForEachGroupOfRows(context, d.examples, d.rows, d.cols, [&](Index row, Index count) {
    const DropoutRow first = RowOf(d, row, 0);
    std::uint32_t rows[kMaxNarrowElements + kMaxWidth] = {}, columns[kMaxNarrowElements] = {};
    RepeatEach(d.row_numbers + row, count, d.cols, rows);
    for (Index col = 0; col < d.cols; ++col)
      columns[col] = first.first_column + (d.broadcast_columns ? 0 : col);
    RepeatAll(columns, d.cols, count * d.cols);
    context.kernels.dropout->anywhere(first, rows, columns, From(d.x, row * d.cols),
                                      From(d.out, row * d.cols), count * d.cols);
  });
}

}  // namespace

void RunDropout(const Context& context, const Dropout& d) {
  // On wider rows, sharing each hash gains more.
  if (IsNarrow(d.cols) && d.cols < 2 * kMaxWidth) return RunNarrowDropout(context, d);
  ForEachRun(context, d.examples * d.rows, d.cols, [&](Index row, Index col, Index count) {
    const Index at = row * d.cols + col;
    context.kernels.dropout->row(RowOf(d, row, col), From(d.x, at), From(d.out, at), count);
  });
}

}  // namespace jaxops
