#include <algorithm>

#include "cpu/attention/attention.h"
#include "cpu/handlers/invoke.h"

namespace jaxops {
namespace {

Shape FourAxes(const Call& call, const std::string& name) {
  const Shape shape = call.ShapeOf(name);
  if (shape.size() != 4) throw std::invalid_argument(name + " must have four axes; got " + Describe(shape));
  return shape;
}

const std::uint32_t* OptionalWords(const Call& call, std::string_view name, const Shape& shape) {
  return call.HasOperand(name) ? call.Words(name, shape) : nullptr;
}

// Only a mask may be broadcast along the keys.
Broadcast ReadLayout(const Call& call, const Attention& job, const std::string& name, bool is_mask) {
  const Shape shape = FourAxes(call, name), whole{job.batch, job.heads, job.queries, job.keys};
  for (int axis = 1; axis < 4; ++axis) {
    if (shape[axis] == whole[axis] || (shape[axis] == 1 && (axis < 3 || is_mask))) continue;
    throw std::invalid_argument(name + " must broadcast to " + Describe(whole) + "; got " + Describe(shape));
  }
  const std::uint32_t* examples = call.Words(name + "_examples", {job.batch});
  if (std::any_of(examples, examples + job.batch, [&](Index example) { return example >= shape[0]; })) {
    throw std::invalid_argument(name + "_examples must be under " + std::to_string(shape[0]));
  }
  return {examples, shape[0], shape[1], shape[2], shape[3]};
}

Attention ReadJob(const Call& call) {
  const Shape query = FourAxes(call, "query"), value = FourAxes(call, "value");
  Attention job;
  job.batch = query[0], job.queries = query[1], job.heads = query[2], job.size = query[3];
  job.keys = value[1], job.key_heads = value[2], job.value_size = value[3];
  if (!job.keys || !job.key_heads || !job.heads || !job.size || !job.value_size ||
      job.heads % job.key_heads) {
    throw std::invalid_argument(
        "keys and heads must not be empty, and heads must come in equal groups; got query " +
        Describe(query) + " and value " + Describe(value));
  }
  job.compute = call.DTypeAttribute("compute_dtype");
  job.scale = call.Attribute<float>("scale"), job.cap = call.Attribute<float>("cap");
  job.fill = call.Attribute<float>("fill"), job.keep_scale = call.Attribute<float>("keep_scale");
  job.masking = static_cast<Masking>(call.Attribute<std::int32_t>("masking"));
  job.lower = call.Attribute<std::int32_t>("lower"), job.upper = call.Attribute<std::int32_t>("upper");

  job.query = call.Operand("query", query);
  job.key = call.Operand("key", {job.batch, job.keys, job.key_heads, job.size});
  job.value = call.Operand("value", {job.batch, job.keys, job.key_heads, job.value_size});
  if (call.HasOperand("bias")) {
    job.bias_layout = ReadLayout(call, job, "bias", false);
    job.bias = call.Operand("bias", call.ShapeOf("bias"));
  }
  const auto flags = [&](const std::string& name, Broadcast& layout) -> const std::uint8_t* {
    if (!call.HasOperand(name)) return nullptr;
    layout = ReadLayout(call, job, name, true);
    return call.Booleans(name, call.ShapeOf(name));
  };
  job.mask = flags("mask", job.mask_layout), job.keep = flags("keep", job.keep_layout);
  job.first_query = OptionalWords(call, "first_query", {job.batch});
  job.query_lengths = OptionalWords(call, "query_lengths", {job.batch});
  job.key_lengths = OptionalWords(call, "key_lengths", {job.batch});
  if ((job.key_segments = OptionalWords(call, "key_segments", {job.batch, job.keys}))) {
    job.query_segments = call.Words("query_segments", {job.batch, job.queries});
  }
  if ((job.dropout_key = OptionalWords(call, "dropout_key", {job.batch, 2}))) {
    job.dropout_rows = call.Words("dropout_rows", {job.batch, job.heads});
    job.dropout_threshold = call.Attribute<std::uint32_t>("dropout_threshold");
  }
  return job;
}

void ForwardHandler(const Context& context, const Call& call) {
  const Attention job = ReadJob(call);
  const Shape out{job.batch, job.queries, job.heads, job.value_size}, rows{job.batch, job.heads, job.queries};
  AttentionResults results;
  results.remainder = call.Result("remainder", out, kOptional);
  results.out = call.Result("out", out, results.remainder.data);
  results.unit = call.Float32Result("unit", rows, results.remainder.data);
  results.lse = call.Float32Result("lse", rows, kOptional);
  results.largest = call.Float32Result("largest", rows, kOptional);
  results.log_sum = call.Float32Result("log_sum", rows, kOptional);
  if (call.HasResult("pivot")) results.pivot = call.ResultWords("pivot", rows);
  RunAttention(context, job, results);
}

void BackwardHandler(const Context& context, const Call& call) {
  const Attention job = ReadJob(call);
  const Shape out{job.batch, job.queries, job.heads, job.value_size}, rows{job.batch, job.heads, job.queries};
  AttentionGradients arrays;
  arrays.out = call.Operand("out", out), arrays.dout = call.Operand("dout", out);
  arrays.remainder = call.Operand("remainder", out), arrays.unit = call.Float32Operand("unit", rows);
  arrays.largest = call.Float32Operand("largest", rows),
  arrays.log_sum = call.Float32Operand("log_sum", rows);
  arrays.pivot = call.Words("pivot", rows);
  arrays.dquery = call.Result("dquery", call.ShapeOf("query"), kOptional);
  arrays.dkey = call.Result("dkey", call.ShapeOf("key"), kOptional);
  arrays.dvalue = call.Result("dvalue", call.ShapeOf("value"), kOptional);
  arrays.query_sums = call.Float32Result(
      "query_sums", {job.batch, job.heads, job.queries, RoundUp(job.size, kMaxWidth)}, arrays.dquery.data);
  if (call.HasResult("dbias")) {
    arrays.dbias_layout = ReadLayout(call, job, "dbias", false);
    arrays.dbias = call.Float32Result("dbias", call.ShapeOf("dbias"));
  }
  RunAttentionBackward(context, job, arrays);
}

}  // namespace
}  // namespace jaxops

JAXOPS_HANDLER(jaxops_attention_forward, jaxops::ForwardHandler);
JAXOPS_HANDLER(jaxops_attention_backward, jaxops::BackwardHandler);
