// Plain data shared by the drivers and by the vector code of every instruction set.
//
// Nothing here may have a function body: the linker would keep one copy of it, perhaps one
// compiled for instructions that this CPU lacks.
#pragma once

#include <cstdint>

namespace jaxops {

using Index = std::int64_t;

// Only the microkernel for int8 reads kI8.
enum class DType { kF16, kBF16, kF32, kI8 };

// kSaved is for a backward that has the slopes which a Sink saved, in place of the pre-activation.
enum class Activation { kIdentity, kRelu, kSquaredRelu, kSigmoid, kSilu, kGelu, kGeluTanh, kSaved };

// A contiguous array. `data` is null for one that is absent.
struct Input {
  const void* data = nullptr;
  DType dtype = DType::kF32;
};

struct Output {
  void* data = nullptr;
  DType dtype = DType::kF32;
};

// A rectangle of a row-major matrix.
struct Block {
  Index row, col, rows, cols;
};

// A row-major matrix, read as round(values) * activation'(preactivation).
struct Source {
  Input values;
  Index stride = 0;
  DType round_to = DType::kF32;
  Activation activation = Activation::kIdentity;
  Input preactivation;
  // If present, it stands in for `values`, whose first element is at `origin` in it. Only products take one.
  const class Maker* maker = nullptr;
  Index origin_row = 0, origin_col = 0;
};

// A row-major matrix, written as activation(sum + bias + addend). `addend` may be `result`.
struct Sink {
  Output result;
  Index stride = 0;
  Input bias;
  Input addend;
  Activation activation = Activation::kIdentity;
  Output preactivation;
  bool saves_slope = false;  // Whether `preactivation` receives the activation's slope instead.
};

}  // namespace jaxops
