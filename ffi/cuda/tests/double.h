// A test double of a GPU, on which the library's own sources run unchanged. Host memory stands for
// the device's, and whatever is enqueued runs at once.
#pragma once

#include <cuda_runtime_api.h>

#include <string_view>

namespace jaxops::test {

// What the double gives as XLA's stream. Work sent to any other is refused.
cudaStream_t XlaStream();

// Counts a call of one of NVIDIA's functions, and says whether the test wants it to fail.
bool Fails(std::string_view function);

}  // namespace jaxops::test
