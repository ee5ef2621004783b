// Compiled once for each instruction set.
#include "cpu/arithmetic/vector.h"
#include "cpu/cross_entropy/vector.h"
#include "cpu/dropout/vector.h"
#include "cpu/gated/vector.h"
#include "cpu/norm/vector.h"
#include "cpu/vector/multiply.h"
#include "cpu/vector/pack.h"
#include "cpu/vector/write_back.h"

#define JAXOPS_QUOTE(name) #name
#define JAXOPS_NAME(name) JAXOPS_QUOTE(name)

namespace jaxops::JAXOPS_ISA {

extern const Kernels kKernels = {JAXOPS_NAME(JAXOPS_ISA), kTileRows, kTileCols, {Pack, PackTransposed<Pack>},
                                 Multiply<AddProducts>,   nullptr,   WriteBack, &kArithmetic,
                                 &kCrossEntropy,          &kDropout, &kGated,   &kNorm};

}  // namespace jaxops::JAXOPS_ISA
