#include "cpu/handlers/call.h"

#include <algorithm>

namespace jaxops {

std::string Describe(const Shape& shape) {
  std::string text;
  for (Index size : shape) text += (text.empty() ? "" : ", ") + std::to_string(size);
  return "[" + text + "]";
}

namespace {

std::vector<const char*>& HandlerNames() {
  static std::vector<const char*> names;
  return names;
}

std::vector<std::string_view> Names(std::string_view list, std::size_t buffers) {
  std::vector<std::string_view> names;
  names.reserve(buffers);
  for (std::size_t begin = 0; begin < list.size();) {
    const std::size_t end = std::min(list.find(',', begin), list.size());
    names.push_back(list.substr(begin, end - begin));
    begin = end + 1;
  }
  if (names.size() != buffers) {
    throw std::invalid_argument("got " + std::to_string(buffers) + " buffers for the names '" +
                                std::string(list) + "'");
  }
  return names;
}

template <typename T>
T Unwrap(ffi::ErrorOr<T> value) {
  if (!value.has_value()) throw std::invalid_argument(value.error().message());
  return *value;
}

Shape Dimensions(const ffi::AnyBuffer& buffer) {
  return {buffer.dimensions().begin(), buffer.dimensions().end()};
}

const ffi::AnyBuffer& Present(const ffi::AnyBuffer* buffer, std::string_view name) {
  if (!buffer) throw std::invalid_argument("buffer " + std::string(name) + " is missing");
  return *buffer;
}

void* Data(const ffi::AnyBuffer* buffer, std::string_view name, const Shape& shape) {
  if (const Shape actual = Dimensions(Present(buffer, name)); actual != shape) {
    throw std::invalid_argument(std::string(name) + " must have shape " + Describe(shape) + "; got " +
                                Describe(actual));
  }
  return buffer->untyped_data();
}

std::invalid_argument WrongType(const ffi::AnyBuffer& buffer, std::string_view name, const char* allowed) {
  return std::invalid_argument(std::string(name) + " must be " + allowed + "; got XLA type " +
                               std::to_string(static_cast<int>(buffer.element_type())));
}

Output Floats(const ffi::AnyBuffer* buffer, std::string_view name, const Shape& shape, bool required) {
  if (!buffer && !required) return {};
  void* data = Data(buffer, name, shape);
  switch (buffer->element_type()) {
    case ffi::F16: return {data, DType::kF16};
    case ffi::BF16: return {data, DType::kBF16};
    case ffi::F32: return {data, DType::kF32};
    default: throw WrongType(*buffer, name, "float16, bfloat16 or float32");
  }
}

float* Float32(const ffi::AnyBuffer* buffer, std::string_view name, const Shape& shape, bool required) {
  const Output found = Floats(buffer, name, shape, required);
  if (found.dtype != DType::kF32) throw WrongType(*buffer, name, "float32");
  return static_cast<float*>(found.data);
}

template <typename T>
T* Exactly(ffi::DataType type, const char* spelled, const ffi::AnyBuffer* buffer, std::string_view name,
           const Shape& shape) {
  void* data = Data(buffer, name, shape);
  if (buffer->element_type() != type) throw WrongType(*buffer, name, spelled);
  return static_cast<T*>(data);
}

}  // namespace

bool ListHandler(const char* name) {
  HandlerNames().push_back(name);
  return true;
}

Call::Call(ffi::RemainingArgs operands, ffi::RemainingRets results, ffi::Dictionary attributes)
    : attributes_(attributes) {
  operands_.reserve(operands.size());
  results_.reserve(results.size());
  for (std::string_view name : Names(Attribute<std::string_view>("operands"), operands.size())) {
    operands_.push_back({name, Unwrap(operands.get<ffi::AnyBuffer>(operands_.size()))});
  }
  for (std::string_view name : Names(Attribute<std::string_view>("results"), results.size())) {
    results_.push_back({name, *Unwrap(results.get<ffi::AnyBuffer>(results_.size()))});
  }
}

DType Call::DTypeAttribute(std::string_view name) const {
  return OneOf<DType>(name, {{"float16", DType::kF16}, {"bfloat16", DType::kBF16}, {"float32", DType::kF32}});
}

Activation Call::ActivationAttribute() const {
  return OneOf<Activation>("activation", {{"identity", Activation::kIdentity},
                                          {"saved", Activation::kSaved},
                                          {"relu", Activation::kRelu},
                                          {"squared_relu", Activation::kSquaredRelu},
                                          {"sigmoid", Activation::kSigmoid},
                                          {"silu", Activation::kSilu},
                                          {"gelu", Activation::kGelu},
                                          {"gelu_tanh", Activation::kGeluTanh}});
}

Index Call::SizeAttribute(std::string_view name) const {
  const Index size = Attribute<Index>(name);
  if (size < 0)
    throw std::invalid_argument(std::string(name) + " must not be negative; got " + std::to_string(size));
  return size;
}

Shape Call::ShapeOf(std::string_view name) const {
  return Dimensions(Present(Find(HasOperand(name) ? operands_ : results_, name), name));
}

bool Call::HasOperand(std::string_view name) const { return Find(operands_, name); }

bool Call::HasResult(std::string_view name) const { return Find(results_, name); }

const std::uint32_t* Call::Words(std::string_view name, const Shape& shape) const {
  return Exactly<std::uint32_t>(ffi::U32, "uint32", Find(operands_, name), name, shape);
}

std::uint32_t* Call::ResultWords(std::string_view name, const Shape& shape) const {
  return Exactly<std::uint32_t>(ffi::U32, "uint32", Find(results_, name), name, shape);
}

Shape Call::Reshaped(std::string_view name, const Shape& shape) const {
  const ffi::AnyBuffer* found = Find(operands_, name);
  if (!found) found = Find(results_, name);
  double count = 1;
  for (const Index size : shape) count *= static_cast<double>(size);
  if (!found || static_cast<double>(found->element_count()) != count) return shape;
  return Dimensions(*found);
}

Input Call::Operand(std::string_view name, const Shape& shape, bool required) const {
  const Output found = Floats(Find(operands_, name), name, shape, required);
  return {found.data, found.dtype};
}

Output Call::Result(std::string_view name, const Shape& shape, bool required) const {
  return Floats(Find(results_, name), name, shape, required);
}

const float* Call::Float32Operand(std::string_view name, const Shape& shape, bool required) const {
  return Float32(Find(operands_, name), name, shape, required);
}

float* Call::Float32Result(std::string_view name, const Shape& shape, bool required) const {
  return Float32(Find(results_, name), name, shape, required);
}

const std::uint8_t* Call::Booleans(std::string_view name, const Shape& shape) const {
  return Exactly<std::uint8_t>(ffi::PRED, "boolean", Find(operands_, name), name, shape);
}

const std::uint8_t* Call::Nibbles(std::string_view name, const Shape& shape) const {
  return Exactly<std::uint8_t>(ffi::U8, "uint8", Find(operands_, name), name, shape);
}

const std::int8_t* Call::Levels(std::string_view name, const Shape& shape) const {
  return Exactly<std::int8_t>(ffi::S8, "int8", Find(operands_, name), name, shape);
}

std::int8_t* Call::ResultLevels(std::string_view name, const Shape& shape) const {
  return Exactly<std::int8_t>(ffi::S8, "int8", Find(results_, name), name, shape);
}

const ffi::AnyBuffer* Call::Find(const std::vector<Named>& buffers, std::string_view name) {
  const auto found =
      std::find_if(buffers.begin(), buffers.end(), [&](const Named& named) { return named.name == name; });
  return found == buffers.end() ? nullptr : &found->buffer;
}

}  // namespace jaxops

// Raise this, and its twin in loader.py, whenever a handler's buffers or attributes change.
JAXOPS_EXPORT int jaxops_interface_version() { return 4; }

// The handlers' names, then null.
JAXOPS_EXPORT const char* jaxops_handler_name(unsigned index) {
  return index < jaxops::HandlerNames().size() ? jaxops::HandlerNames()[index] : nullptr;
}

JAXOPS_EXPORT const char* jaxops_jaxlib_version() { return JAXOPS_JAXLIB_VERSION; }
