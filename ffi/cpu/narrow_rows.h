// Short rows that end in part of a vector are run together, as one long row. An operand that they share is
// spelt out for it first, and the terms of its gradient are added up afterwards. Two that alternate are taken
// apart.
#pragma once

#include <algorithm>

#include "cpu/kernels.h"

namespace jaxops {

inline constexpr Index kMaxNarrowElements = 2048;

// A partly filled vector costs as much as several whole ones.
inline bool IsNarrow(Index cols) { return cols < 16 * kMaxWidth && cols % kMaxWidth != 0; }

// Between `rows` pairs of runs of `bytes`, and each pair's first and second runs laid end to end. Those two
// need kSpareBytes after their ends.
inline constexpr Index kSpareBytes = 16;
void SplitPairs(const void* pairs, Index rows, Index bytes, char* firsts, char* seconds);
void JoinPairs(void* pairs, Index rows, Index bytes, const char* firsts, const char* seconds);

// Fills `cols` elements with each of `rows` values, and up to 3 more after the last.
template <typename T>
void RepeatEach(const T* values, Index rows, Index cols, T* to) {
  for (Index row = 0; row < rows; ++row, to += cols) {
    const T value = values[row];
    for (Index col = 0; col < cols; col += 4) to[col] = to[col + 1] = to[col + 2] = to[col + 3] = value;
  }
}

// Repeats the first `period` elements until there are `count`.
template <typename T>
void RepeatAll(T* values, Index period, Index count) {
  for (Index done = period; done < count; done *= 2)
    std::copy_n(values, std::min(done, count - done), values + done);
}

// One operand, over `rows` neighbouring rows of `cols`.
class NarrowRows {
 public:
  // `first` is the operand along the first of them.
  NarrowRows(const Kernels& kernels, const RowOperand& first, bool varies_by_row, Index rows, Index cols);

  RowOperand AsOneRow();
  // After the kernel has run.
  void AddUpTerms();

 private:
  bool shared() const { return first_.broadcast || !varies_by_row_; }

  const RowOperand first_;
  const bool varies_by_row_;
  const Index rows_, cols_;
  float values_[kMaxNarrowElements + kMaxWidth], terms_[kMaxNarrowElements + 4];
};

}  // namespace jaxops
