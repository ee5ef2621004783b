// Products on pairs of bfloat16. Besides what isa/common.h lists, the instruction set defines:
//
//   PairNeighbours(a, b)                a and then b, rounded: each pair is two neighbouring lanes
//   PairLanes(a, b)                     each lane of a with the same lane of b, rounded
//   AddPairProducts(pair, pairs, sum)   adds the dot product of *pair with each of `pairs`
#include "cpu/vector/gather.h"
#include "cpu/vector/pack.h"

namespace jaxops::JAXOPS_ISA {
namespace {

static_assert(kParts == 2 && kTileParts == 2);

template <Activation kind>
void PairRowsWith(const Source from, const Block block, const Packed to, float* column_sums) {
  for (Index row = 0; row < block.rows; row += 2) {
    const Index start = (block.row + row) * from.stride + block.col;
    float* group = to.data + row / 2 * to.row_step;
    const bool whole_pair = row + 1 < block.rows;
    const auto pack = [&](Index col, auto lanes) JAXOPS_LAMBDA {
      const Floats a = Read<kind>(from, start + col, lanes, DType::kF32);
      const Floats b = whole_pair ? Read<kind>(from, start + from.stride + col, lanes, DType::kF32) : 0.0f;
      if (column_sums) Store(column_sums + col, Load(column_sums + col) + (a + b));
      Store(group, Map([](F32 x, F32 y) JAXOPS_LAMBDA { return PairLanes(x, y); }, a, b));
      group += to.group_step;
    };
    ForEachGroupOf<kind == Activation::kIdentity>(block.cols, pack, from.values, from.preactivation);
  }
}

template <Activation kind>
void PairColumnsWith(const Source from, const Block block, const Packed to) {
  for (Index row = 0; row < block.rows; ++row) {
    const Index start = (block.row + row) * from.stride + block.col;
    float* groups = to.data + row * to.row_step;
    const auto pack = [&](Index col, auto lanes) JAXOPS_LAMBDA {
      const Floats x = Read<kind>(from, start + col, lanes, DType::kF32);
      const std::uint64_t pair = col / 2;
      StoreRegister(groups + pair / kTileCols * to.group_step + pair % kTileCols,
                    PairNeighbours(x.part[0], x.part[1]));
    };
    ForEachGroupOf<kind == Activation::kIdentity>(block.cols, pack, from.values, from.preactivation);
  }
}

void PairRows(const Source& from, Block block, Packed to, float* column_sums) {
  WithActivation(from.activation,
                 [&](auto kind) { PairRowsWith<decltype(kind)::value>(from, block, to, column_sums); });
}

void PairColumns(const Source& from, Block block, Packed to, float*) {
  WithActivation(from.activation,
                 [&](auto kind) { PairColumnsWith<decltype(kind)::value>(from, block, to); });
}

struct PairArithmetic : FloatArithmetic {
  static JAXOPS_INLINE F32 AddProducts(const float* pair, F32 pairs, F32 sum) {
    return AddPairProducts(pair, pairs, sum);
  }
};

}  // namespace

extern const Microkernel kPairs = {kTileRows,
                                   kTileCols,
                                   2,
                                   DType::kBF16,
                                   {PairRows, PackTransposed<PairRows, 2, 1>},
                                   {PairColumns, PackTransposed<PairColumns, 1, 2>},
                                   Multiply<PairArithmetic, false>,
                                   Gather<PairArithmetic>};

}  // namespace jaxops::JAXOPS_ISA
