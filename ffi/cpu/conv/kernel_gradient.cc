// The kernel's gradient sums over pixels. A task has some channels on either side, and a slice of the boxes.
// Pairs of bfloat16 are made of two images, so that every tap finds them aligned.
#include <algorithm>
#include <cstring>

#include "cpu/conv/conv.h"
#include "cpu/conv/stage.h"
#include "cpu/slices.h"

namespace jaxops {
namespace {

constexpr Index kBoxWords = 48 << 10, kMostOutputs = 512;
// A task's sums have about this many rows, and at most this many columns.
constexpr Index kTaskRows = 600, kTaskCols = 256;
// As for a product, the slices depend on the shape alone.
constexpr Index kWantedTasks = 32, kLeastSliceOutputs = 1024, kMaxPartialSums = 2 << 20;
constexpr double kLeastCostPerOutput = 32;

struct Task {
  const Phase* phase;
  Index channel, channels, row;  // Of x, and where those start within a tap of the kernel.
  Index col, cols;
};

class KernelGradient {
 public:
  KernelGradient(const Kernels& kernels, const Conv& conv, Input x, Input dz)
      : kernels_(kernels),
        conv_(conv),
        batch_(conv.windows[0].inputs),
        by_column_(conv.is_depthwise()),
        micro_(SelectMicrokernel(kernels, by_column_ || batch_ == 1 ? DType::kF32 : conv.compute)),
        x_{x, conv.groups * conv.inputs, conv.compute, Activation::kIdentity, {}},
        dz_{dz, conv.groups * conv.outputs, DType::kF32, Activation::kIdentity, {}} {
    Windows windows = conv.windows;
    windows[0].inputs = windows[0].outputs = Words(micro_, batch_);
    phases_ = PhasesOf(windows);
    for (const Window& window : windows) outputs_ *= window.outputs;
  }

  void RunAll(const Context& context, Output dw) const {
    std::vector<Task> tasks;
    Index taps = 0;
    for (const Phase& phase : phases_) taps += AddTasks(phase, tasks);
    const Index rows = conv_.taps() * conv_.inputs, cols = dz_.stride, parts = tasks.size();
    const Index most =
        std::min({CeilDiv(kWantedTasks, std::max<Index>(parts, 1)), kMaxPartialSums / (rows * cols),
                  outputs_ / std::max<Index>(phases_.size(), 1) / kLeastSliceOutputs});
    Index slices = 1;
    while (2 * slices <= most) slices *= 2;

    std::vector<float> partials(slices > 1 ? slices * rows * cols : 0);
    if (taps < conv_.taps()) std::memset(dw.data, 0, Bytes(dw.dtype, rows * cols));
    const double per_output = std::max<double>(rows, kLeastCostPerOutput);
    const Index threads =
        UsefulThreads(context, per_output * static_cast<double>(outputs_ * micro_.per_word * cols));
    ParallelFor(context, threads, slices * parts, [&](Index task) {
      const Index slice = task / parts;
      RunTask(tasks[task % parts], slice, slices, slices > 1 ? Output{&partials[slice * rows * cols]} : dw);
    });
    if (slices == 1) return;
    const Sink sink{dw, cols, {}, {}, Activation::kIdentity, {}};
    const Index adders = UsefulThreads(context, 16.0 * static_cast<double>(partials.size()));
    ParallelFor(context, adders, adders, [&](Index part) {
      for (Index row = rows * part / adders; row < rows * (part + 1) / adders; ++row) {
        WriteSumOfSlices(kernels_, &partials[row * cols], slices, rows * cols, row, cols, sink);
      }
    });
  }

 private:
  // Returns how many taps the phase has.
  Index AddTasks(const Phase& phase, std::vector<Task>& tasks) const {
    const Index taps = phase[1].taps.size() * phase[2].taps.size() * phase[3].taps.size();
    if (taps == 0) return 0;
    for (Index col = 0; by_column_ && col < conv_.groups; col += kConvCols) {
      const Index cols = std::min(kConvCols, conv_.groups - col);
      tasks.push_back({&phase, col, cols, 0, col, cols});
    }
    const Index channels = std::max<Index>(std::min(kTaskRows / taps, kTaskCols) / kMaxWidth, 1) * kMaxWidth;
    for (Index group = 0; !by_column_ && group < conv_.groups; ++group) {
      for (Index row = 0; row < conv_.inputs; row += channels) {
        for (Index col = 0; col < conv_.outputs; col += kTaskCols) {
          tasks.push_back({&phase, group * conv_.inputs + row, std::min(channels, conv_.inputs - row), row,
                           group * conv_.outputs + col, std::min(kTaskCols, conv_.outputs - col)});
        }
      }
    }
    return taps;
  }

  void RunTask(const Task& task, Index slice, Index slices, Output to) const {
    const Phase& phase = *task.phase;
    const Index stride = PixelStride(task.channels), per_tap = by_column_ ? 1 : task.channels;
    const Index dz_stride = PixelStride(task.cols);
    const Boxes boxes(phase, std::min(kMostOutputs, kBoxWords / dz_stride), kBoxWords / stride);
    const Point largest = ReadBy(phase, boxes.extent());
    const Index rows = TapsOf(phase, conv_.windows, largest).size() * per_tap,
                tall = RoundUp(rows, kMaxTileRows);
    const Index x_words = StagedWords(Volume(largest), stride),
                dz_words = StagedWords(Volume(boxes.extent()), dz_stride);
    const Index sum_words = tall * RoundUp(task.cols, kConvCols);
    const Workspace workspace(x_words + dz_words + sum_words);
    float *const x = workspace.data(), *const dz = x + x_words, *const sums = dz + dz_words;
    std::fill_n(sums, sum_words, 0.0f);

    std::vector<const float*> lefts(tall, x);
    std::vector<Run> runs;
    for (Index number = boxes.count() * slice / slices; number < boxes.count() * (slice + 1) / slices;
         ++number) {
      const Box box = boxes[number];
      const Region inputs = InputsOf(phase, box, x_, task.channel, task.channels);
      StageByImages(micro_, inputs, batch_, x, stride);
      auto left = lefts.begin();
      for (const Tap& tap : TapsOf(phase, conv_.windows, inputs.extent)) {
        for (Index i = 0; i < per_tap; ++i) *left++ = x + tap.offset * stride + i;
      }
      runs.clear();
      ForEachRow(box.extent, [&](const Point& row) {
        runs.push_back({WindowStart(phase, inputs.extent, row) * stride, box.extent.back()});
      });
      StageByImages(micro_, OutputsOf(phase, box, dz_, task.col, task.cols), batch_, dz, dz_stride);
      for (Index col = 0; col < task.cols; col += kConvCols) {
        const Index cols = std::min(kConvCols, task.cols - col);
        (by_column_ ? kernels_.gather_by_column
                    : micro_.gather)({rows, cols, lefts.data(), runs.data(), static_cast<Index>(runs.size()),
                                      phase.back().stride * stride, dz + col, dz_stride, micro_.tile_cols,
                                      sums + col * tall, kConvCols, true});
      }
    }

    const Sink sink{to, dz_.stride, {}, {}, Activation::kIdentity, {}};
    const float* of_tap = sums;
    for (const Tap& tap : TapsOf(phase, conv_.windows, largest)) {
      for (Index col = 0; col < task.cols; col += kConvCols) {
        const Block block{tap.index * conv_.inputs + task.row, task.col + col, per_tap,
                          std::min(kConvCols, task.cols - col)};
        kernels_.write_back(of_tap + col * tall, kConvCols, block, sink);
      }
      of_tap += per_tap * kConvCols;
    }
  }

  const Kernels& kernels_;
  const Conv& conv_;
  const Index batch_;
  const bool by_column_;
  const Microkernel& micro_;
  const Source x_, dz_;
  std::vector<Phase> phases_;
  Index outputs_ = 1;
};

}  // namespace

void ConvKernelGradient(const Context& context, const Conv& conv, Input x, Input dz, Output dw) {
  KernelGradient(context.kernels, conv, x, dz).RunAll(context, dw);
}

}  // namespace jaxops
