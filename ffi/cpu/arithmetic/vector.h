// Both gradients of x + y, x - y, x * y or x / y along a row, each stored or summed unrounded.
#pragma once

#include "cpu/arithmetic/kernels.h"
#include "cpu/vector/rows.h"

namespace jaxops::JAXOPS_ISA {

JAXOPS_INLINE float SumInOrder(const Floats& x) {
  F32 lanes = x.part[0];
  JAXOPS_UNROLL for (int i = 1; i < kParts; ++i) lanes += x.part[i];
  float sum = 0;
  JAXOPS_UNROLL for (int i = 0; i < kLanes; ++i) sum += lanes[i];
  return sum;
}

template <typename Lanes>
JAXOPS_INLINE void AddTo(float* sums, Index at, Lanes lanes, const Floats& terms) {
  Store(Output{sums}, at, Untyped(lanes), Load(Input{sums}, at, Untyped(lanes)) + terms);
}

JAXOPS_INLINE bool IsWanted(const RowOperand& operand) { return operand.gradient.data || operand.sums; }

template <typename Array>
JAXOPS_INLINE Array Skipping(Array array, Index count) {
  if (array.data) array.data = (char*)array.data + count * ItemSize(array.dtype);
  return array;
}

JAXOPS_INLINE RowOperand AlongRow(RowOperand operand, Index row) {
  operand.values = Skipping(operand.values, row * operand.step);
  operand.gradient = Skipping(operand.gradient, row * operand.step);
  if (operand.sums) operand.sums += row * operand.sums_step;
  return operand;
}

// An operand's values, and the destination of its gradient, for the length of one row.
class RowCursor {
 public:
  JAXOPS_INLINE explicit RowCursor(const RowOperand& operand) : operand_(operand) {
    if (!operand.broadcast || !operand.values.data) return;
    const F32 first = Load(operand.values, 0, Partial{1}).part[0];
    shared_ = first[0];
  }

  JAXOPS_INLINE bool wanted() const { return IsWanted(operand_); }
  JAXOPS_INLINE Input streamed() const { return operand_.broadcast ? Input{} : operand_.values; }

  template <typename Lanes>
  JAXOPS_INLINE Floats Read(Index at, Lanes lanes) const {
    if (operand_.broadcast) return shared_;
    PrefetchStream(operand_.values, at, lanes);
    return Load(operand_.values, at, lanes);
  }

  template <typename Lanes>
  JAXOPS_INLINE void Write(Index at, Lanes lanes, const Floats& gradient) {
    if (operand_.gradient.data) {
      PrefetchStream(operand_.gradient, at, lanes);
      Store(operand_.gradient, at, lanes, gradient);
    } else if (operand_.broadcast) {
      total_ = total_ + InBounds(gradient, Untyped(lanes));
    } else {
      AddTo(operand_.sums, at, lanes, gradient);
    }
  }

  JAXOPS_INLINE void Finish() const {
    if (operand_.broadcast && operand_.sums) *operand_.sums += SumInOrder(total_);
  }

 private:
  // Lanes past the end may hold 0 / 0 or 0 * inf.
  static JAXOPS_INLINE Floats InBounds(const Floats& x, Whole) { return x; }
  static JAXOPS_INLINE Floats InBounds(const Floats& x, Partial lanes) {
    float values[kWidth];
    Store(values, x);
    return Load(Input{values}, 0, lanes);
  }

  const RowOperand operand_;
  float shared_ = 0;
  Floats total_ = 0.0f;
};

// A bias's gradient is often all that is wanted. It has so little to do that a cursor's branches would show.
template <bool negated>
void SumRows(Input dout, Index step, const RowOperand operand, Index rows, Index cols) {
  for (Index row = 0; row < rows; ++row) {
    float* const sums = operand.sums + row * operand.sums_step;
    const auto terms = [&](Index col, auto lanes) JAXOPS_LAMBDA {
      const Index at = row * step + col;
      PrefetchStream(dout, at, lanes);
      return negated ? -Load(dout, at, lanes) : Load(dout, at, lanes);
    };
    if (operand.broadcast) {
      Floats total = 0.0f;
      const auto add = [&](Index col, auto lanes) JAXOPS_LAMBDA { total = total + terms(col, lanes); };
      ForEachGroupOf(cols, add, dout);
      *sums += SumInOrder(total);
    } else {
      const auto add = [&](Index col, auto lanes)
                           JAXOPS_LAMBDA { AddTo(sums, col, lanes, terms(col, lanes)); };
      ForEachGroupOf(cols, add, dout);
    }
  }
}

template <Arithmetic op>
JAXOPS_INLINE void BackwardRow(Input dout, const RowOperand& x_operand, const RowOperand& y_operand,
                               Index count) {
  RowCursor x(x_operand), y(y_operand);
  const auto group = [&](Index at, auto lanes) JAXOPS_LAMBDA {
    PrefetchStream(dout, at, lanes);
    const Floats g = Load(dout, at, lanes);
    if constexpr (op == Arithmetic::kMultiply) {
      if (x.wanted()) x.Write(at, lanes, g * y.Read(at, lanes));
      if (y.wanted()) y.Write(at, lanes, g * x.Read(at, lanes));
    } else if constexpr (op == Arithmetic::kDivide) {
      // Two quotients, since y * y leaves float32's range long before the gradient does.
      const Floats divisor = y.Read(at, lanes), quotient = g / divisor;
      if (x.wanted()) x.Write(at, lanes, quotient);
      if (y.wanted()) y.Write(at, lanes, -quotient * (x.Read(at, lanes) / divisor));
    } else {
      if (x.wanted()) x.Write(at, lanes, g);
      if (y.wanted()) y.Write(at, lanes, op == Arithmetic::kAdd ? g : -g);
    }
  };
  ForEachGroupOf(count, group, dout, x.streamed(), y.streamed(), x_operand.gradient, y_operand.gradient);
  x.Finish();
  y.Finish();
}

template <Arithmetic op>
void BackwardRows(Input dout, Index step, const RowOperand x, const RowOperand y, Index rows, Index cols) {
  if constexpr (op == Arithmetic::kAdd || op == Arithmetic::kSubtract) {
    if (x.sums && !IsWanted(y)) return SumRows<false>(dout, step, x, rows, cols);
    if (y.sums && !IsWanted(x)) return SumRows<op == Arithmetic::kSubtract>(dout, step, y, rows, cols);
  }
  for (Index row = 0; row < rows; ++row)
    BackwardRow<op>(Skipping(dout, row * step), AlongRow(x, row), AlongRow(y, row), cols);
}

inline void ArithmeticBackwardRows(Arithmetic op, Input dout, Index step, const RowOperand& x,
                                   const RowOperand& y, Index rows, Index cols) {
  switch (op) {
    case Arithmetic::kAdd: return BackwardRows<Arithmetic::kAdd>(dout, step, x, y, rows, cols);
    case Arithmetic::kSubtract: return BackwardRows<Arithmetic::kSubtract>(dout, step, x, y, rows, cols);
    case Arithmetic::kMultiply: return BackwardRows<Arithmetic::kMultiply>(dout, step, x, y, rows, cols);
    case Arithmetic::kDivide: return BackwardRows<Arithmetic::kDivide>(dout, step, x, y, rows, cols);
  }
}

inline constexpr ArithmeticKernels kArithmetic{ArithmeticBackwardRows};

}  // namespace jaxops::JAXOPS_ISA
