// For an instruction that sums four products of int8. The instruction set's header describes it as Quads.
#include "cpu/vector/levels.h"

namespace jaxops::JAXOPS_ISA {

extern const Microkernel kQuads = MicrokernelFor<Quads>();

}  // namespace jaxops::JAXOPS_ISA
