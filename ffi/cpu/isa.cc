#include "cpu/isa.h"

#include <atomic>

#if defined(JAXOPS_X86)
#include <cpuid.h>
#elif defined(JAXOPS_ARM) && defined(__linux__)
#include <sys/auxv.h>
#endif

namespace jaxops {

#define JAXOPS_DECLARE_KERNELS(isa) \
  namespace isa {                   \
  extern const Kernels kKernels;    \
  }
JAXOPS_DECLARE_KERNELS(baseline)
JAXOPS_DECLARE_KERNELS(avx2)
JAXOPS_DECLARE_KERNELS(avx512)
JAXOPS_DECLARE_KERNELS(neon)
namespace avx512_bf16 {
extern const Microkernel kPairs;
}
namespace avx512_vnni {
extern const Microkernel kQuads;
}
namespace neon_dotprod {
extern const Microkernel kQuads;
}

namespace {

#if defined(JAXOPS_X86)
struct Cpuid {
  unsigned eax = 0, ebx = 0, ecx = 0, edx = 0;
  Cpuid(unsigned leaf, unsigned subleaf) { __get_cpuid_count(leaf, subleaf, &eax, &ebx, &ecx, &edx); }
};

// AVX-512 BF16 doubles AMD's multiply-add rate. On Intel's cores our float32 products beat it.
bool HasFastPairs() {
  constexpr unsigned kAvx512Bf16 = 1u << 5;
  return __builtin_cpu_is("amd") && (Cpuid(7, 1).eax & kAvx512Bf16);
}
#elif defined(JAXOPS_QUADS)
bool HasDotProducts() {
#if defined(__linux__)
  constexpr unsigned long kAsimdDp = 1ul << 20;
  return getauxval(AT_HWCAP) & kAsimdDp;
#elif defined(__APPLE__)
  return true;
#else
  return false;
#endif
}
#endif

std::vector<const Kernels*> Detect() {
  std::vector<const Kernels*> found;
#if defined(JAXOPS_X86)
  // Unlike cpuid, __builtin_cpu_supports also checks that the system saves the registers.
  if (__builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
      __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl")) {
    static Kernels widest = avx512::kKernels;
#if defined(JAXOPS_AVX512_BF16)
    if (HasFastPairs()) widest.pairs = &avx512_bf16::kPairs;
#endif
#if defined(JAXOPS_QUADS)
    if (__builtin_cpu_supports("avx512vnni")) widest.levels = &avx512_vnni::kQuads;
#endif
    found.push_back(&widest);
  }
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") && (Cpuid(1, 0).ecx & bit_F16C)) {
    found.push_back(&avx2::kKernels);
  }
#elif defined(JAXOPS_ARM)
  static Kernels widest = neon::kKernels;
#if defined(JAXOPS_QUADS)
  if (HasDotProducts()) widest.levels = &neon_dotprod::kQuads;
#endif
  found.push_back(&widest);
#endif
  found.push_back(&baseline::kKernels);
  return found;
}

std::atomic<const Kernels*> selected{nullptr};

}  // namespace

const std::vector<const Kernels*>& AvailableKernels() {
  static const std::vector<const Kernels*> available = Detect();
  return available;
}

const Kernels& ActiveKernels() {
  const Kernels* kernels = selected.load();
  return kernels ? *kernels : *AvailableKernels().front();
}

bool SelectKernels(std::string_view name) {
  for (const Kernels* kernels : AvailableKernels()) {
    if (name == kernels->name) {
      selected.store(kernels);
      return true;
    }
  }
  return false;
}

bool MultipliesInt8Faster() {
  const Kernels& kernels = ActiveKernels();
#if defined(JAXOPS_ARM)
  if (kernels.levels == neon::kKernels.levels) return false;
#endif
  return &kernels != &baseline::kKernels;
}

bool HasBFloat16MatrixUnits() {
#if defined(JAXOPS_X86)
  constexpr unsigned kAmxBf16 = 1u << 22;
  const bool unused_pairs = HasFastPairs() && !AvailableKernels().front()->pairs;
  return __builtin_cpu_supports("avx512f") && ((Cpuid(7, 0).edx & kAmxBf16) || unused_pairs);
#elif defined(JAXOPS_ARM) && defined(__linux__)
  constexpr unsigned long kBf16 = 1ul << 14;
  return getauxval(AT_HWCAP2) & kBf16;
#else
  return false;
#endif
}

}  // namespace jaxops
