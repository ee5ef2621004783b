// The boundary with XLA: finding and checking a call's buffers, and turning exceptions into errors.
//
// Every handler takes any number of buffers, with the attributes "operands" and "results" naming
// them in order, separated by commas. A buffer that isn't named is absent.
#pragma once

#include <stdexcept>
#include <string>
#include <string_view>
#include <vector>

#include "cpu/arrays.h"
#include "cpu/parallel.h"
#include "xla/ffi/api/ffi.h"

namespace jaxops {

namespace ffi = xla::ffi;

std::string Describe(const Shape& shape);

// Every method throws std::invalid_argument for what it can't accept.
class Call {
 public:
  Call(ffi::RemainingArgs operands, ffi::RemainingRets results, ffi::Dictionary attributes);

  template <typename T>
  T Attribute(std::string_view name) const {
    const auto value = attributes_.get<T>(name);
    if (!value.has_value())
      throw std::invalid_argument("attribute " + std::string(name) + " is missing or mistyped");
    return *value;
  }
  DType DTypeAttribute(std::string_view name) const;
  Activation ActivationAttribute() const;
  Index SizeAttribute(std::string_view name) const;
  Arithmetic ArithmeticAttribute() const;

  // For buffers whose shapes only the handler can judge.
  Shape ShapeOf(std::string_view name) const;
  bool HasOperand(std::string_view name) const;
  const std::uint32_t* Words(std::string_view name, const Shape& shape) const;
  bool HasResult(std::string_view name) const;
  Input Operand(std::string_view name, const Shape& shape, bool required = true) const;
  Output Result(std::string_view name, const Shape& shape, bool required = true) const;

 private:
  struct Named {
    std::string_view name;
    ffi::AnyBuffer buffer;
  };
  static const ffi::AnyBuffer* Find(const std::vector<Named>& buffers, std::string_view name);

  ffi::Dictionary attributes_;
  std::vector<Named> operands_, results_;
};

inline constexpr bool kOptional = false;

using Handler = void (*)(const Context&, const Call&);

ffi::Error Invoke(const char* name, Handler handler, ffi::ThreadPool pool, ffi::RemainingArgs operands,
                  ffi::RemainingRets results, ffi::Dictionary attributes) noexcept;

}  // namespace jaxops

#define JAXOPS_EXPORT extern "C" __attribute__((visibility("default")))

#define JAXOPS_HANDLER(symbol, handler)                                                         \
  JAXOPS_EXPORT XLA_FFI_Error* symbol(XLA_FFI_CallFrame*);                                      \
  XLA_FFI_DEFINE_HANDLER_SYMBOL(                                                                \
      symbol, [](auto... arguments) { return jaxops::Invoke(#symbol, handler, arguments...); }, \
      xla::ffi::Ffi::Bind().Ctx<xla::ffi::ThreadPool>().RemainingArgs().RemainingRets().Attrs())
