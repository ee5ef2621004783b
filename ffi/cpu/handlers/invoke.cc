#include "cpu/handlers/invoke.h"

#include <utility>

#include "cpu/isa.h"

namespace jaxops {

ffi::Error Invoke(const char* name, Handler handler, ffi::ThreadPool pool, ffi::RemainingArgs operands,
                  ffi::RemainingRets results, ffi::Dictionary attributes) noexcept {
  return Guarded(name, [&] {
    const Call call(operands, results, attributes);
    // A large result is usually fresh memory, and faulting it in page by page costs as much as a
    // kernel. NumPy does the same for its arrays, from the same size.
    for (std::size_t i = 0; i < results.size(); ++i) {
      const ffi::AnyBuffer result = **results.get<ffi::AnyBuffer>(i);
      if (result.size_bytes() >= (4 << 20)) PreferHugePages(result.untyped_data(), result.size_bytes());
    }
    const Context context{ActiveKernels(), pool.num_threads(),
                          [&pool](std::function<void()> task) { pool.Schedule(std::move(task)); }};
    handler(context, call);
  });
}

}  // namespace jaxops
