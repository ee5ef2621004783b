#include "cpu/gated/halves.h"

#include <algorithm>
#include <cstring>

namespace jaxops {
namespace {

// Copies up to kSpareBytes - 1 too many, which is much faster than an exact copy of a few bytes.
void CopyRoughly(char* to, const char* from, Index bytes) {
  for (Index done = 0; done < bytes; done += kSpareBytes) std::memcpy(to + done, from + done, kSpareBytes);
}

// How many of `rows` pairs end far enough from the last one's end to be copied roughly.
Index RoughRows(Index rows, Index bytes) {
  return std::max<Index>(rows - (kSpareBytes / (2 * bytes) + 1), 0);
}

}  // namespace

void SplitPairs(const void* pairs, Index rows, Index bytes, char* firsts, char* seconds) {
  const char* from = static_cast<const char*>(pairs);
  Index at = 0;
  for (const Index end = RoughRows(rows, bytes) * bytes; at < end; at += bytes) {
    CopyRoughly(firsts + at, from + 2 * at, bytes);
    CopyRoughly(seconds + at, from + 2 * at + bytes, bytes);
  }
  for (; at < rows * bytes; at += bytes) {
    std::memcpy(firsts + at, from + 2 * at, bytes);
    std::memcpy(seconds + at, from + 2 * at + bytes, bytes);
  }
}

void JoinPairs(void* pairs, Index rows, Index bytes, const char* firsts, const char* seconds) {
  char* to = static_cast<char*>(pairs);
  Index at = 0;
  for (const Index end = RoughRows(rows, bytes) * bytes; at < end; at += bytes) {
    CopyRoughly(to + 2 * at, firsts + at, bytes);
    CopyRoughly(to + 2 * at + bytes, seconds + at, bytes);
  }
  for (; at < rows * bytes; at += bytes) {
    std::memcpy(to + 2 * at, firsts + at, bytes);
    std::memcpy(to + 2 * at + bytes, seconds + at, bytes);
  }
}

}  // namespace jaxops
