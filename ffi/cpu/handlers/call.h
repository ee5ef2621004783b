// The boundary with XLA: finding and checking a call's buffers, and turning exceptions into errors.
// The CUDA library shares it.
//
// Every handler takes any number of buffers, with the attributes "operands" and "results" naming
// them in order, separated by commas. A buffer that isn't named is absent.
#pragma once

#include <new>
#include <stdexcept>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "cpu/arrays.h"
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
  // The value that a text attribute names.
  template <typename T>
  T OneOf(std::string_view name, std::initializer_list<std::pair<std::string_view, T>> table) const {
    const auto text = Attribute<std::string_view>(name);
    for (const auto& [key, value] : table) {
      if (key == text) return value;
    }
    std::string allowed;
    for (const auto& entry : table) allowed += (allowed.empty() ? "" : ", ") + std::string(entry.first);
    throw std::invalid_argument(std::string(name) + " must be one of " + allowed + "; got '" +
                                std::string(text) + "'");
  }
  DType DTypeAttribute(std::string_view name) const;
  Activation ActivationAttribute() const;
  Index SizeAttribute(std::string_view name) const;

  // For buffers whose shapes only the handler can judge.
  Shape ShapeOf(std::string_view name) const;
  bool HasOperand(std::string_view name) const;
  const std::uint32_t* Words(std::string_view name, const Shape& shape) const;
  std::uint32_t* ResultWords(std::string_view name, const Shape& shape) const;
  const std::int8_t* Levels(std::string_view name, const Shape& shape) const;
  std::int8_t* ResultLevels(std::string_view name, const Shape& shape) const;
  const std::uint8_t* Nibbles(std::string_view name, const Shape& shape) const;
  const std::uint8_t* Booleans(std::string_view name, const Shape& shape) const;
  bool HasResult(std::string_view name) const;
  // The buffer's shape if it has as many elements, and else `shape`. XLA may copy an array to add an axis
  // of 1.
  Shape Reshaped(std::string_view name, const Shape& shape) const;
  Input Operand(std::string_view name, const Shape& shape, bool required = true) const;
  Output Result(std::string_view name, const Shape& shape, bool required = true) const;
  const float* Float32Operand(std::string_view name, const Shape& shape, bool required = true) const;
  float* Float32Result(std::string_view name, const Shape& shape, bool required = true) const;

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

template <typename Body>
ffi::Error Guarded(const char* name, Body body) noexcept {
  try {
    try {
      body();
      return ffi::Error::Success();
    } catch (const std::invalid_argument& error) {
      return ffi::Error::InvalidArgument(std::string(name) + ": " + error.what());
    } catch (const std::bad_alloc&) {
      return ffi::Error(ffi::ErrorCode::kResourceExhausted,
                        std::string(name) + ": out of memory for scratch space");
    } catch (const std::exception& error) {
      return ffi::Error::Internal(std::string(name) + ": " + error.what());
    }
  } catch (...) {
    // Even the message could not be built. This one is short enough to need no allocation.
    return ffi::Error(ffi::ErrorCode::kResourceExhausted, "out of memory");
  }
}

// Adds a name to those that the library tells Python of.
bool ListHandler(const char* name);

}  // namespace jaxops

#define JAXOPS_EXPORT extern "C" __attribute__((visibility("default")))

// Exports `symbol`, which calls invoke(its name, handler, XLA's `context`, operands, results, attributes).
#define JAXOPS_BIND(symbol, invoke, context, handler)                                   \
  JAXOPS_EXPORT XLA_FFI_Error* symbol(XLA_FFI_CallFrame*);                              \
  [[maybe_unused]] static const bool symbol##_is_listed = jaxops::ListHandler(#symbol); \
  XLA_FFI_DEFINE_HANDLER_SYMBOL(                                                        \
      symbol, [](auto... arguments) { return invoke(#symbol, handler, arguments...); }, \
      xla::ffi::Ffi::Bind().Ctx<context>().RemainingArgs().RemainingRets().Attrs())
