// One tile of a product, called as another kernel would: strided, batched, and with its own epilogue.
#include "cpu/product/tile.h"

#include <cstdlib>
#include <memory>

#include "tests/support.h"

namespace jaxops::test {
namespace {

// Allocated to the byte, and full of NaN.
struct Scratch {
  explicit Scratch(std::size_t bytes) : memory(std::aligned_alloc(64, bytes), std::free) {
    std::memset(memory.get(), 0xFF, bytes);
  }
  std::unique_ptr<void, void (*)(void*)> memory;
};

// [tokens, heads, size], whose heads are the batch.
struct Heads {
  Index tokens, heads, size;
  Array values;

  Heads(Index tokens, Index heads, Index size, DType dtype, std::mt19937& random)
      : tokens(tokens), heads(heads), size(size), values(tokens * heads * size, dtype, random) {}

  double operator()(Index token, Index head, Index i) const {
    return values[(token * heads + head % heads) * size + i];
  }

  Factor AsFactor(bool depth_major) {
    Factor factor;
    factor.source.values = values.in();
    factor.source.stride = heads * size;
    factor.depth_major = depth_major;
    factor.batch_stride = heads == 1 ? 0 : size;
    return factor;
  }
};

bool Close(double got, double exact, Index depth) { return std::fabs(got - exact) <= 1e-6 * (depth + 1); }

void TestPartOfABatch(const Kernels& kernels, unsigned seed, Index rows, Index cols, Index depth) {
  std::mt19937 random(seed);
  const auto coin = [&] { return random() % 2 == 0; };
  const auto margin = [&] { return static_cast<Index>(random() % 4); };
  Tile tile;
  tile.block = {margin(), margin(), rows, cols};
  tile.begin = margin(), tile.end = tile.begin + depth;
  tile.batch = 1 + margin(), tile.compute = kernels.pairs && coin() ? DType::kBF16 : DType::kF32;
  const auto stored = [&](Index side, bool depth_major) {
    const DType dtype = tile.compute == DType::kBF16 ? DType::kBF16 : kDTypes[random() % 3];
    return Heads(depth_major ? tile.end : side, coin() ? tile.batch : 1, depth_major ? side : tile.end, dtype,
                 random);
  };
  const bool flip_left = coin(), flip_right = coin();
  Heads left = stored(tile.block.row + rows, flip_left), right = stored(tile.block.col + cols, flip_right);
  tile.left = left.AsFactor(flip_left), tile.right = right.AsFactor(flip_right);

  std::vector<int> visits(tile.batch * rows * cols);
  bool close = true;
  const Scratch scratch(TileScratchBytes(rows, cols, depth > kBlockDepth));
  MultiplyTile(kernels, tile, scratch.memory.get(), [&](Index item, Block strip, float* sums, Index stride) {
    for (Index r = strip.row; r < strip.row + strip.rows; ++r) {
      for (Index c = strip.col; c < strip.col + strip.cols; ++c) {
        double exact = 0;
        for (Index k = tile.begin; k < tile.end; ++k) {
          exact += (flip_left ? left(k, item, r) : left(r, item, k)) *
                   (flip_right ? right(k, item, c) : right(c, item, k));
        }
        close &= Close(sums[(r - strip.row) * stride + c - strip.col], exact, depth);
        ++visits.at((item * rows + r - tile.block.row) * cols + c - tile.block.col);
      }
    }
  });
  Check(close && visits == std::vector<int>(visits.size(), 1), "a tile, seed " + std::to_string(seed));
}

// relu(q @ k.T) @ v for each head, with the second product inside the first one's epilogue.
void TestChainedProducts(const Kernels& kernels) {
  constexpr Index kQueries = 29, kKeys = 300, kHeads = 3, kSize = 24;
  std::mt19937 random(0);
  Heads q(kQueries, kHeads, kSize, DType::kBF16, random), k(kKeys, kHeads, kSize, DType::kBF16, random);
  Heads v(kKeys, 1, kSize, DType::kF16, random);
  std::vector<float> out(kHeads * kQueries * kSize);
  const Scratch outer(TileScratchBytes(kQueries, kKeys, false)),
      inner(TileScratchBytes(kMaxTileRows, kSize, false));

  const Tile scores{q.AsFactor(false), k.AsFactor(false), {0, 0, kQueries, kKeys}, 0, kSize, kHeads};
  MultiplyTile(
      kernels, scores, outer.memory.get(), [&](Index head, Block strip, float* weights, Index stride) {
        for (Index i = 0; i < strip.rows * stride; ++i) weights[i] = std::fmax(weights[i], 0.0f);
        Tile mix{{}, v.AsFactor(true), {0, 0, strip.rows, kSize}, 0, strip.cols};
        mix.left.source.values = {weights}, mix.left.source.stride = stride;
        mix.right.source.values = From(v.values.in(), strip.col * kSize);
        MultiplyTile(kernels, mix, inner.memory.get(), [&](Index, Block part, float* sums, Index step) {
          float* rows = &out[(head * kQueries + strip.row + part.row) * kSize];
          for (Index i = 0; i < part.rows * kSize; ++i) rows[i] += sums[i / kSize * step + i % kSize];
        });
      });

  bool close = true;
  for (Index row = 0; row < kHeads * kQueries; ++row) {
    const Index head = row / kQueries;
    double exact[kSize] = {};
    for (Index key = 0; key < kKeys; ++key) {
      double score = 0;
      for (Index i = 0; i < kSize; ++i) score += q(row % kQueries, head, i) * k(key, head, i);
      for (Index i = 0; i < kSize; ++i) exact[i] += std::fmax(score, 0) * v(key, head, i);
    }
    for (Index i = 0; i < kSize; ++i) close &= Close(out[row * kSize + i], exact[i], kKeys);
  }
  Check(close, "a product inside an epilogue");
}

}  // namespace

void TestTiles(const Kernels& kernels) {
  const Index edges[] = {0, 1, 5, 6, 13, 31, 33};
  std::mt19937 random(0);
  const auto edge = [&] { return edges[random() % std::size(edges)]; };
  unsigned seed = 0;
  for (; seed < 100; ++seed) TestPartOfABatch(kernels, seed, edge(), edge(), edge());
  for (; seed < 112; seed += 3) {
    TestPartOfABatch(kernels, seed, 7, 290, 259);
    TestPartOfABatch(kernels, seed + 1, 290, 7, 256);
    TestPartOfABatch(kernels, seed + 2, 13, 17, 1031);
  }
  TestChainedProducts(kernels);
}

}  // namespace jaxops::test
