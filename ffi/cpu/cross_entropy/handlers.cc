#include "cpu/cross_entropy/cross_entropy.h"
#include "cpu/handlers/invoke.h"
#include "cpu/packed/read_call.h"

namespace jaxops {
namespace {

Index Positive(const Call& call, std::string_view name, Index most = INT32_MAX) {
  const Index size = call.SizeAttribute(name);
  if (size == 0 || size > most) {
    throw std::invalid_argument(std::string(name) + " must be from 1 to " + std::to_string(most) + "; got " +
                                std::to_string(size));
  }
  return size;
}

void CrossEntropyHandler(const Context& context, const Call& call) {
  CrossEntropy job;
  const Index m = job.m = call.SizeAttribute("m"), k = job.k = call.SizeAttribute("k");
  const Index n = job.n = Positive(call, "n");
  job.chunk_rows = Positive(call, "chunk_rows", kMaxChunkRows);
  job.slices = Positive(call, "slices");
  job.transpose_w = call.Attribute<bool>("transpose_w");
  job.compute = call.DTypeAttribute("compute_dtype");
  const Shape w = job.transpose_w ? Shape{n, k} : Shape{k, n};
  const auto coefficient = [&](const char* name) { return call.Float32Operand(name, {m}, kOptional); };
  const auto result = [&](const char* name, const Shape& shape, bool required = kOptional) {
    return call.Float32Result(name, shape, required);
  };

  job.x = call.Operand("x", {m, k});
  const auto packed = ReadPacked(call, w, job.compute);
  job.w_maker = OrNull(packed);
  if (!packed) job.w = call.Operand("w", w);
  job.head = {call.Operand("bias", {n}, kOptional), call.Attribute<float>("scale"),
              call.Attribute<float>("cap"), call.Attribute<bool>("rules_out")};
  job.labels = call.Words("labels", {m});
  if (call.HasOperand("is_wanted")) job.is_wanted = call.Words("is_wanted", {m});
  job.per_lse = coefficient("per_lse");
  job.per_picked = coefficient("per_picked");
  job.per_mean = coefficient("per_mean");
  job.per_square = coefficient("per_square");
  job.per_largest = coefficient("per_largest");

  job.loss = result("loss", {m});
  job.largest = result("largest", {m});
  job.log_sum = result("log_sum", {m});
  job.picked = result("picked", {m});
  job.mean = result("mean", {m});
  if (call.HasResult("argmax")) job.argmax = call.ResultWords("argmax", {m});
  job.dx = result("dx", {m, k});
  job.dw = result("dw", w);
  job.dbias = result("dbias", {n});
  job.logits = result("logits", {job.chunk_rows, RoundUp(n, kMaxBlockWidth)}, job.dx || job.dw || job.dbias);
  job.partial_dx = result("partial_dx", {job.slices, job.chunk_rows, k}, job.dx);
  RunCrossEntropy(context, job);
}

}  // namespace
}  // namespace jaxops

JAXOPS_HANDLER(jaxops_cross_entropy_forward, jaxops::CrossEntropyHandler);
JAXOPS_HANDLER(jaxops_cross_entropy_backward, jaxops::CrossEntropyHandler);
