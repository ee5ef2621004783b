// Takes glu's narrow rows apart, so that each half runs as one long row.
#pragma once

#include "cpu/types.h"

namespace jaxops {

// Between `rows` pairs of runs of `bytes`, and each pair's first and second runs laid end to end. Those two
// need kSpareBytes after their ends.
inline constexpr Index kSpareBytes = 16;
void SplitPairs(const void* pairs, Index rows, Index bytes, char* firsts, char* seconds);
void JoinPairs(void* pairs, Index rows, Index bytes, const char* firsts, const char* seconds);

}  // namespace jaxops
