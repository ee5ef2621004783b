// The forward, and the input's gradient, which is the same work on a transposed kernel. A task stages a box
// of the input. It then packs the weights of a few columns at a time, and runs all the box's windows over
// them.
#include <algorithm>

#include "cpu/conv/conv.h"
#include "cpu/conv/stage.h"

namespace jaxops {
namespace {

// A staged box, and the packed weights beside it, stay in L2.
constexpr Index kBoxWords = 96 << 10, kMostOutputs = 4096;
// Their sums stay in L1 until they are written.
constexpr Index kPixelsAtOnce = 4 * kMaxTileRows;
constexpr Index kTasksPerThread = 4, kLeastOutputs = 192;
constexpr double kLeastCostPerOutput = 32;

struct Task {
  const Phase* phase;
  Box box;
  Index group, first_col, cols;
};

class Correlation {
 public:
  // For a depthwise layer, kConvCols channels count as a group.
  Correlation(const Kernels& kernels, const Conv& conv, bool is_transposed, Input x, Input w,
              const Sink& sink)
      : kernels_(kernels),
        conv_(conv),
        is_transposed_(is_transposed),
        by_column_(conv.is_depthwise()),
        micro_(SelectMicrokernel(kernels, by_column_ ? DType::kF32 : conv.compute)),
        depth_(is_transposed ? conv.outputs : conv.inputs),
        width_(is_transposed ? conv.inputs : conv.outputs),
        x_{x, conv.groups * depth_, is_transposed ? DType::kF32 : conv.compute, Activation::kIdentity, {}},
        w_{w, conv.groups * conv.outputs, conv.compute, Activation::kIdentity, {}},
        sink_(sink) {
    Windows windows = conv.windows;
    for (Window& window : windows) window = is_transposed ? window.Transposed() : window;
    phases_ = PhasesOf(windows);
  }

  void RunAll(const Context& context) const {
    Index pixels = 1;
    for (const Window& window : conv_.windows) pixels *= window.outputs;
    const double per_output = std::max<double>(conv_.taps() * conv_.inputs, kLeastCostPerOutput);
    const Index threads = UsefulThreads(context, per_output * static_cast<double>(pixels * w_.stride));
    const std::vector<Task> tasks = Tasks(threads == 1 ? 1 : threads * kTasksPerThread);
    ParallelFor(context, threads, tasks.size(), [&](Index task) { RunTask(tasks[task]); });
  }

 private:
  Index Groups() const { return by_column_ ? CeilDiv(conv_.groups, kConvCols) : conv_.groups; }
  Index Stride(Index cols) const {
    return PixelStride(by_column_ ? RoundUp(cols, 16) : Words(micro_, depth_));
  }

  // No bit depends on how it is cut.
  std::vector<Task> Tasks(Index wanted) const {
    std::vector<Task> tasks;
    wanted = CeilDiv(wanted, std::max<Index>(phases_.size(), 1) * Groups());
    const Index blocks = by_column_ ? 1 : CeilDiv(width_, kConvCols);
    for (const Phase& phase : phases_) {
      const Index outputs = Volume({phase[0].count, phase[1].count, phase[2].count, phase[3].count});
      // Each box packs the weights again, so few pixels are shared out by their columns.
      const Index most =
          std::clamp(CeilDiv(outputs, wanted), std::min(kLeastOutputs * blocks, kMostOutputs), kMostOutputs);
      const Boxes boxes(phase, most, kBoxWords / Stride(kConvCols));
      const Index step = CeilDiv(blocks, std::min(CeilDiv(wanted, boxes.count()), blocks)) * kConvCols;
      for (Index box = 0; box < boxes.count(); ++box) {
        for (Index group = 0; group < Groups(); ++group) {
          const Index cols = by_column_ ? std::min(kConvCols, conv_.groups - group * kConvCols) : width_;
          for (Index col = 0; col < cols; col += step)
            tasks.push_back({&phase, boxes[box], group, col, std::min(step, cols - col)});
        }
      }
    }
    return tasks;
  }

  // `col` counts within the group.
  void PackWeights(const std::vector<Tap>& taps, Index group, Index col, Index cols, Packed to) const {
    for (const Tap& tap : taps) {
      const Index row = tap.index * conv_.inputs, first = group * (by_column_ ? kConvCols : conv_.outputs);
      if (is_transposed_ && !by_column_) {
        micro_.of_columns.transposed(w_, {row + col, first, cols, depth_}, to, nullptr);
      } else {
        micro_.of_rows.plain(w_, {row, first + col, depth_, cols}, to, nullptr);
      }
      to.data += Words(micro_, depth_) * to.row_step;
    }
  }

  // Neighbouring taps make one run, if nothing lies between their pixels.
  std::vector<Run> RunsOf(const std::vector<Tap>& taps, Index stride, Index step) const {
    std::vector<Run> runs;
    for (const Tap& tap : taps) {
      const Index offset = tap.offset * stride;
      if (runs.empty() || runs.back().offset + runs.back().count * step != offset)
        runs.push_back({offset, 0});
      runs.back().count += Words(micro_, depth_);
    }
    return runs;
  }

  void RunTask(const Task& task) const {
    const Phase& phase = *task.phase;
    const Index channel = task.group * (by_column_ ? kConvCols : depth_), stride = Stride(task.cols);
    const Region inputs = InputsOf(phase, task.box, x_, channel, by_column_ ? task.cols : depth_);
    const Region outputs = OutputsOf(phase, task.box, {}, 0, 0);
    const std::vector<Tap> taps = TapsOf(phase, conv_.windows, inputs.extent);
    const Index step = by_column_ ? stride : 1;
    const std::vector<Run> runs = RunsOf(taps, stride, step);
    // Transposing writes up to three more rows.
    const Index depth = taps.size() * Words(micro_, depth_) + 4,
                staged = StagedWords(Volume(inputs.extent), stride);
    const Workspace workspace(staged + depth * kConvCols);
    const Packed weights{workspace.data() + staged, micro_.tile_cols, depth * micro_.tile_cols};
    if (!taps.empty()) StageByChannels(micro_, inputs, workspace.data(), stride);

    const Index count = Volume(task.box.extent), length = task.box.extent.back();
    std::vector<const float*> lefts(count + kMaxTileRows, workspace.data());
    std::vector<Index> row_starts;
    ForEachRow(task.box.extent, [&](const Point& row) {
      const float* const first = workspace.data() + WindowStart(phase, inputs.extent, row) * stride;
      for (Index i = 0; i < length; ++i)
        lefts[row_starts.size() * length + i] = first + i * phase.back().stride * stride;
      row_starts.push_back(RowStart(outputs, row) + outputs.places.back().first);
    });

    alignas(64) float sums[kPixelsAtOnce * kConvCols] = {};
    for (Index col = task.first_col; col < task.first_col + task.cols; col += kConvCols) {
      const Index cols = std::min(kConvCols, task.first_col + task.cols - col);
      // Where a narrow layer's pixels touch, a row of them is written as one.
      const bool is_flat =
          cols == sink_.stride && cols % 16 == 0 && outputs.places.back().step == 1 && !sink_.bias.data;
      const Index sum_stride = is_flat ? cols : kConvCols;
      PackWeights(taps, task.group, col, cols, weights);
      for (Index first = 0; first < count; first += kPixelsAtOnce) {
        const Index end = std::min(first + kPixelsAtOnce, count);
        const Index apart = outputs.places.back().step,
                    feature = task.group * (by_column_ ? kConvCols : width_) + col;
        const auto for_each_piece = [&](auto visit) {
          for (Index at = first, rows; at < end; at += rows) {
            rows = std::min(end - at, length - at % length);
            visit(at - first, row_starts[at / length] + at % length * apart, rows);
          }
        };
        for_each_piece([&](Index, Index pixel, Index rows) {
          const Output to = From(sink_.result, pixel * sink_.stride + feature);
          FetchPixels({to.data, to.dtype}, rows, apart * sink_.stride, cols);
        });
        (by_column_ ? kernels_.gather_by_column : micro_.gather)(
            {end - first, cols, &lefts[first], runs.data(), static_cast<Index>(runs.size()), step,
             weights.data, weights.row_step, weights.group_step, sums, sum_stride, false});
        for_each_piece([&](Index row, Index pixel, Index rows) {
          Write(sums + row * sum_stride, pixel, is_flat ? rows : apart,
                is_flat ? Block{0, 0, 1, rows * cols} : Block{0, feature, rows, cols});
        });
      }
    }
  }

  void Write(const float* sums, Index pixel, Index apart, Block block) const {
    Sink sink = sink_;
    sink.result = From(sink.result, pixel * sink.stride);
    sink.preactivation = From(sink.preactivation, pixel * sink.stride);
    sink.stride *= apart;
    kernels_.write_back(sums, kConvCols, block, sink);
  }

  const Kernels& kernels_;
  const Conv& conv_;
  const bool is_transposed_, by_column_;
  const Microkernel& micro_;
  const Index depth_, width_;  // A group's channels, on the way in and out.
  const Source x_, w_;
  const Sink sink_;
  std::vector<Phase> phases_;
};

}  // namespace

void ConvForward(const Context& context, const Conv& conv, Input x, Input w, const Sink& out) {
  Correlation(context.kernels, conv, false, x, w, out).RunAll(context);
}

void ConvInputGradient(const Context& context, const Conv& conv, Input dz, Input w, Output dx) {
  const Sink sink{dx, conv.groups * conv.inputs, {}, {}, Activation::kIdentity, {}};
  Correlation(context.kernels, conv, true, dz, w, sink).RunAll(context);
}

}  // namespace jaxops
