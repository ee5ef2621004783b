// Compiled once for each instruction set.
#include "cpu/arithmetic/vector.h"
#include "cpu/attention/vector.h"
#include "cpu/cross_entropy/vector.h"
#include "cpu/dropout/vector.h"
#include "cpu/gated/vector.h"
#include "cpu/group_norm/vector.h"
#include "cpu/norm/vector.h"
#include "cpu/packed/vector.h"
#include "cpu/quantize/vector.h"
#include "cpu/vector/gather.h"
#include "cpu/vector/levels.h"
#include "cpu/vector/multiply.h"
#include "cpu/vector/pack.h"
#include "cpu/vector/write_back.h"

#define JAXOPS_QUOTE(name) #name
#define JAXOPS_NAME(name) JAXOPS_QUOTE(name)

namespace jaxops::JAXOPS_ISA {

// On an Ice Lake, 6 x 4 registers reach 98% of the peak, and 12 x 2 reach 86%.
constexpr bool kWidensTiles = kTileRows == 12;

constexpr Packers kPackers = {Pack, PackTransposed<Pack>};
constexpr Microkernel kFloats = {kTileRows,
                                 kTileCols,
                                 1,
                                 DType::kF32,
                                 kPackers,
                                 kPackers,
                                 Multiply<FloatArithmetic, kWidensTiles>,
                                 Gather<FloatArithmetic>};
constexpr Microkernel kLevels = MicrokernelFor<Levels>();

extern const Kernels kKernels = {JAXOPS_NAME(JAXOPS_ISA),
                                 kTileRows,
                                 kTileCols,
                                 kPackers,
                                 &kFloats,
                                 nullptr,
                                 &kLevels,
                                 Gather<FloatArithmetic, true>,
                                 WriteBack,
                                 &kArithmetic,
                                 &kAttention,
                                 &kCrossEntropy,
                                 &kDropout,
                                 &kGated,
                                 &kGroupNorm,
                                 &kNorm,
                                 &kPacked,
                                 &kQuantize};

}  // namespace jaxops::JAXOPS_ISA
