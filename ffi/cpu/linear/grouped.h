// Layers that each take a run of the rows, as the experts of a mixture do. All their tasks share one queue.
#pragma once

#include <cstdint>

#include "cpu/linear/linear.h"

namespace jaxops {

// `linear.w` holds `count` matrices, and its x isn't transposed. Group g has the rows from starts[g] up to
// ends[g], less any that lie before an earlier group's end or past the last row. Other rows give zeros.
struct Groups {
  Linear linear;
  Index count = 0;
  const std::uint32_t *starts = nullptr, *ends = nullptr;
};

void GroupedForward(const Context& context, const Groups& groups, Output out);

// A gradient that is absent is not computed.
void GroupedBackward(const Context& context, const Groups& groups, Input dout, Output dx, Output dw);

}  // namespace jaxops
