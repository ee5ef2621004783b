// Runs a handler on XLA's CPU thread pool.
#pragma once

#include "cpu/handlers/call.h"
#include "cpu/parallel.h"

namespace jaxops {

using Handler = void (*)(const Context&, const Call&);

ffi::Error Invoke(const char* name, Handler handler, ffi::ThreadPool pool, ffi::RemainingArgs operands,
                  ffi::RemainingRets results, ffi::Dictionary attributes) noexcept;

}  // namespace jaxops

#define JAXOPS_HANDLER(symbol, handler) JAXOPS_BIND(symbol, jaxops::Invoke, xla::ffi::ThreadPool, handler)
