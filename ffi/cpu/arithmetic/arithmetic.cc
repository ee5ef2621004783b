// dout is cut into boxes, by its shape alone. A box sums each gradient in float32. If it spans all
// that a gradient is summed over, it writes the result. Otherwise it fills its part of a slice, and
// the slices are added up in order at the end.
#include "cpu/arithmetic/arithmetic.h"

#include <algorithm>
#include <cstring>
#include <functional>
#include <memory>
#include <numeric>

#include "cpu/arithmetic/narrow_rows.h"
#include "cpu/slices.h"

namespace jaxops {
namespace {

// A float32 sum has at most kMaxRowsPerSum terms, or a lane's share of kMaxBoxCols.
constexpr Index kMaxRowsPerSum = 256, kMaxBoxCols = 16384;
constexpr Index kFirstBoxCols = 4096, kMinBox = 1 << 16, kMaxBox = 1 << 18, kTargetBoxes = 128;
constexpr double kCostPerElement = 24;
static_assert(2 * (kMaxBox + kMaxWidth) * sizeof(float) <= kScratchBytes);

Index Size(const Shape& shape) {
  return std::accumulate(shape.begin(), shape.end(), Index{1}, std::multiplies());
}

// Row-major strides, but 0 along axes of size 1, which broadcasts them.
Shape Strides(const Shape& shape) {
  Shape strides(shape.size());
  Index stride = 1;
  for (std::size_t axis = shape.size(); axis--; stride *= shape[axis])
    strides[axis] = shape[axis] == 1 ? 0 : stride;
  return strides;
}

Index RowStep(const Shape& strides) { return strides.size() > 1 ? strides.end()[-2] : 0; }

Index Dot(const Shape& a, const Shape& b) {
  return std::inner_product(a.begin(), a.end(), b.begin(), Index{0});
}

// Steps over that many rows of a box. Returns false after the last.
bool NextRow(Shape& index, const Shape& extents, Index step = 1) {
  for (std::size_t axis = index.size() - 1; axis--; step = 1) {
    if ((index[axis] += step) < extents[axis]) return true;
    index[axis] = 0;
  }
  return false;
}

bool SumsOver(const BroadcastOperand& operand, const Shape& shape, std::size_t axis) {
  return operand.gradient.data && operand.shape[axis] != shape[axis];
}

// Summed axes grow first, and evenly, which keeps the slices few.
Shape PlanBox(const Shape& shape, const BroadcastOperand& x, const BroadcastOperand& y) {
  const std::size_t last = shape.size() - 1;
  const Index volume = std::clamp(Size(shape) / kTargetBoxes, kMinBox, kMaxBox);
  Shape box(shape.size(), 1);
  box[last] = std::min(shape[last], kFirstBoxCols);
  const auto grow = [&](std::size_t axis, Index limit) {
    const Index extent = std::min({2 * box[axis], shape[axis], limit});
    if (extent <= box[axis] || Size(box) / box[axis] * extent > volume) return false;
    box[axis] = extent;
    return true;
  };
  for (bool grew = true; grew;) {
    grew = false;
    for (std::size_t axis = last; axis--;) {
      const Index other_rows = Size(box) / box[last] / box[axis];
      if (SumsOver(x, shape, axis) || SumsOver(y, shape, axis))
        grew |= grow(axis, kMaxRowsPerSum / other_rows);
    }
  }
  for (std::size_t axis = shape.size(); axis--;) {
    if (axis != last && (SumsOver(x, shape, axis) || SumsOver(y, shape, axis))) continue;
    while (grow(axis, axis == last ? kMaxBoxCols : kMaxBox)) continue;
  }
  return box;
}

// One operand, across all boxes.
class Side {
 public:
  Side(const BroadcastOperand& operand, const Shape& shape, const Shape& box)
      : operand_(operand),
        strides_(Strides(operand.shape)),
        summed_(operand.gradient.data && operand.shape != shape),
        box_sums_(box),
        slices_(shape.size(), 1) {
    for (std::size_t axis = 0; axis < shape.size(); ++axis) {
      if (!SumsOver(operand, shape, axis)) continue;
      box_sums_[axis] = 1;
      slices_[axis] = CeilDiv(shape[axis], box[axis]);
    }
    sum_strides_ = Strides(box_sums_);
    slice_strides_ = Strides(slices_);
    if (Size(slices_) > 1) partials_.reset(new float[Size(slices_) * Size(operand.shape)]);
  }

  void BeginBox(float* sums) const { std::fill_n(sums, summed_ ? Size(box_sums_) + kMaxWidth : 0, 0.0f); }

  bool VariesByRow() const { return operand_.shape.end()[-2] > 1; }

  RowOperand Row(const Shape& origin, const Shape& index, float* sums) const {
    RowOperand row;
    row.values = From(operand_.values, At(origin, index));
    row.broadcast = operand_.shape.back() == 1;
    row.step = RowStep(strides_);
    row.sums_step = RowStep(sum_strides_);
    if (summed_) {
      row.sums = sums + Dot(index, sum_strides_);
    } else {
      row.gradient = From(operand_.gradient, At(origin, index));
    }
    return row;
  }

  void EndBox(const Kernels& kernels, const Shape& position, const Shape& origin, Shape extents,
              const float* sums) const {
    if (!summed_) return;
    for (std::size_t axis = 0; axis < extents.size(); ++axis)
      extents[axis] = std::min(extents[axis], box_sums_[axis]);
    Sink sink;
    sink.result = operand_.gradient;
    if (partials_) sink.result = {partials_.get() + Dot(position, slice_strides_) * Size(operand_.shape)};
    // A column of sums is contiguous, and goes as one row.
    if (operand_.shape.back() == 1 && extents.size() > 1) std::swap(extents.end()[-2], extents.back());
    Shape index(extents.size());
    do {
      kernels.write_back(sums + Dot(index, sum_strides_), 0, {0, At(origin, index), 1, extents.back()}, sink);
    } while (NextRow(index, extents));
  }

  void AddUpSlices(const Context& context) const {
    if (!partials_) return;
    const Index size = Size(operand_.shape), count = Size(slices_);
    const Index threads = UsefulThreads(context, kCostPerElement * static_cast<double>(size * count));
    const Index share = CeilDiv(size, threads);
    ParallelFor(context, threads, CeilDiv(size, share), [&](Index task) {
      const Index first = task * share;
      Sink sink;
      sink.result = From(operand_.gradient, first);
      WriteSumOfSlices(context.kernels, partials_.get() + first, count, size, 0,
                       std::min(share, size - first), sink);
    });
  }

 private:
  Index At(const Shape& origin, const Shape& index) const {
    return Dot(origin, strides_) + Dot(index, strides_);
  }

  const BroadcastOperand& operand_;
  const Shape strides_;
  const bool summed_;
  Shape box_sums_, slices_, sum_strides_, slice_strides_;
  std::unique_ptr<float[]> partials_;
};

}  // namespace

void ArithmeticBackward(const Context& context, Arithmetic op, Input dout, const Shape& shape,
                        const BroadcastOperand& x_operand, const BroadcastOperand& y_operand) {
  if (Size(shape) == 0) {
    for (const BroadcastOperand* operand : {&x_operand, &y_operand}) {
      const Output to = operand->gradient;
      if (to.data) std::memset(to.data, 0, Bytes(to.dtype, Size(operand->shape)));
    }
    return;
  }
  const std::size_t rank = shape.size();
  const Shape box = PlanBox(shape, x_operand, y_operand), strides = Strides(shape);
  const Side x(x_operand, shape, box), y(y_operand, shape, box);
  Shape grid(rank);
  std::transform(shape.begin(), shape.end(), box.begin(), grid.begin(), CeilDiv);

  const Index threads = UsefulThreads(context, kCostPerElement * static_cast<double>(Size(shape)));
  // Starting a row costs more than a few whole vectors, too.
  const bool narrow =
      rank > 1 && shape.back() > 1 && (IsNarrow(shape.back()) || shape.back() < 4 * kMaxWidth);
  const Index step = narrow ? kMaxNarrowElements / shape.back() : kMaxBox;
  const auto backward_rows = context.kernels.arithmetic->backward_rows;
  const Index boxes = Size(grid), tasks = std::min(boxes, 8 * threads);
  ParallelFor(context, threads, tasks, [&](Index task) {
    float* x_sums = static_cast<float*>(ThreadScratch());
    float* y_sums = x_sums + kMaxBox + kMaxWidth;
    Shape position(rank), origin(rank), extents(rank), index(rank);
    for (Index number = boxes * task / tasks; number < boxes * (task + 1) / tasks; ++number) {
      Index rest = number;
      for (std::size_t axis = rank; axis--; rest /= grid[axis]) {
        position[axis] = rest % grid[axis];
        origin[axis] = position[axis] * box[axis];
        extents[axis] = std::min(box[axis], shape[axis] - origin[axis]);
      }
      x.BeginBox(x_sums);
      y.BeginBox(y_sums);
      do {
        const Input from = From(dout, Dot(origin, strides) + Dot(index, strides));
        const RowOperand x_row = x.Row(origin, index, x_sums), y_row = y.Row(origin, index, y_sums);
        const Index cols = extents.back(),
                    rows = rank == 1 ? 1 : std::min(step, extents[rank - 2] - index[rank - 2]);
        if (!narrow || rows == 1) {
          backward_rows(op, from, RowStep(strides), x_row, y_row, rows, cols);
          continue;
        }
        NarrowRows x_rows(context.kernels, x_row, x.VariesByRow(), rows, cols);
        NarrowRows y_rows(context.kernels, y_row, y.VariesByRow(), rows, cols);
        backward_rows(op, from, 0, x_rows.AsOneRow(), y_rows.AsOneRow(), 1, rows * cols);
        x_rows.AddUpTerms();
        y_rows.AddUpTerms();
      } while (NextRow(index, extents, step));
      x.EndBox(context.kernels, position, origin, extents, x_sums);
      y.EndBox(context.kernels, position, origin, extents, y_sums);
    }
  });
  x.AddUpSlices(context);
  y.AddUpSlices(context);
}

}  // namespace jaxops
