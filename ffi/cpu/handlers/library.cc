// What jaxops/backends/native/cpu.py asks through ctypes.
#include "cpu/handlers/call.h"
#include "cpu/isa.h"

// The available instruction sets, best first, then null.
JAXOPS_EXPORT const char* jaxops_available_isa(unsigned index) {
  const auto& available = jaxops::AvailableKernels();
  return index < available.size() ? available[index]->name : nullptr;
}

JAXOPS_EXPORT const char* jaxops_active_isa() { return jaxops::ActiveKernels().name; }

JAXOPS_EXPORT int jaxops_select_isa(const char* name) { return jaxops::SelectKernels(name); }

JAXOPS_EXPORT int jaxops_multiplies_pairs() { return jaxops::ActiveKernels().pairs != nullptr; }

JAXOPS_EXPORT int jaxops_has_bfloat16_matrix_units() { return jaxops::HasBFloat16MatrixUnits(); }

JAXOPS_EXPORT int jaxops_multiplies_int8_faster() { return jaxops::MultipliesInt8Faster(); }
