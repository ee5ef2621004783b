// Reads the weight "w" of a call, which may be quantised.
#pragma once

#include <optional>

#include "cpu/handlers/call.h"
#include "cpu/packed/packed.h"

namespace jaxops {

// `shape` is that of the floats. Values are rounded to their own dtype, unless that is left to `compute`.
inline std::optional<PackedStack> ReadPacked(const Call& call, Shape shape, DType compute) {
  if (!call.HasOperand("w_scales")) return std::nullopt;
  Index& height = shape.end()[-2];
  const Index rows = height;
  Codes codes;
  codes.cols = shape.back();
  codes.block = call.SizeAttribute("w_block");
  if (codes.block == 0 || rows == 0) throw std::invalid_argument("a quantised w must have rows and a block");
  codes.table = call.Float32Operand("w_table", {16}, kOptional);
  const DType dtype = call.DTypeAttribute("w_dtype");
  codes.round_to = dtype == compute ? DType::kF32 : dtype;
  height = CeilDiv(rows, codes.table ? 2 : 1);
  codes.bytes =
      codes.table ? call.Nibbles("w", shape) : reinterpret_cast<const std::uint8_t*>(call.Levels("w", shape));
  height = CeilDiv(rows, codes.block);
  codes.scales = call.Float32Operand("w_scales", shape);
  return PackedStack(codes, rows);
}

inline const Maker* OrNull(const std::optional<PackedStack>& packed) { return packed ? &*packed : nullptr; }

}  // namespace jaxops
