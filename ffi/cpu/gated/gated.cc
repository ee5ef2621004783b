#include "cpu/gated/gated.h"

#include "cpu/arrays.h"
#include "cpu/gated/halves.h"
#include "cpu/runs.h"

namespace jaxops {
namespace {

void RunNarrowGlu(const Context& context, const Glu& g) {
  ForEachGroupOfRows(context, 1, g.rows, g.cols, [&](Index row, Index count) {
    alignas(64) char up[4 * kMaxNarrowElements + kSpareBytes], gate[sizeof up], dup[sizeof up],
        dgate[sizeof up];
    const Index at = row * g.cols;
    SplitPairs(From(g.x, 2 * at).data, count, Bytes(g.x.dtype, g.cols), up, gate);
    context.kernels.gated->row({g.activation,
                                {gate, g.x.dtype},
                                {up, g.x.dtype},
                                From(g.dout, at),
                                From(g.out, at),
                                {dgate, g.dx.dtype},
                                {dup, g.dx.dtype}},
                               count * g.cols);
    if (g.dx.data) JoinPairs(From(g.dx, 2 * at).data, count, Bytes(g.dx.dtype, g.cols), dup, dgate);
  });
}

}  // namespace

void RunGated(const Context& context, const Gated& a, Index size) {
  ForEachRun(context, 1, size, [&](Index, Index at, Index count) {
    context.kernels.gated->row({a.activation, From(a.gate, at), From(a.up, at), From(a.dout, at),
                                From(a.out, at), From(a.dgate, at), From(a.dup, at)},
                               count);
  });
}

void RunGlu(const Context& context, const Glu& g) {
  if (IsNarrow(g.cols)) return RunNarrowGlu(context, g);
  ForEachRun(context, g.rows, g.cols, [&](Index row, Index col, Index count) {
    const Index at = row * g.cols + col, up = at + row * g.cols, gate = up + g.cols;
    context.kernels.gated->row({g.activation, From(g.x, gate), From(g.x, up), From(g.dout, at),
                                From(g.out, at), From(g.dx, gate), From(g.dx, up)},
                               count);
  });
}

}  // namespace jaxops
