// A microkernel for float32 weights that moves some of the work from the multipliers to the adders.
//
// AMD's cores have two vector adders beside their two multiply-add units, and an ordinary product
// leaves the adders idle. Winograd's inner product (1968) gets two terms from one multiplication:
//
//   x0 * w0 + x1 * w1 = (x0 + w1) * (x1 + w0) - x0 * x1 - w0 * w1
//
// The last two products depend on one operand each, so their sums are computed when that operand is
// packed. Of every four inputs, two are paired in this way and two are multiplied as usual. That
// keeps both kinds of unit busy. docs/benchmarks.md has the gain.
//
// x + w would lose the low bits of the smaller one. So each row of activations and each output's
// weights are divided by a power of two, which brings their root mean square between 1 and 2.
#pragma once

#include "panels.h"

// Multiplies a tile of rows by a strip of weights.
struct WinogradMicrokernel {
  static constexpr int kTileRows = Isa::kFloatTileRows;
  static constexpr bool kPacksWholeRows = true;
  static constexpr int kInputsPerStep = 4;  // It is _WINOGRAD_STEP in matrices.py.
  static constexpr int kStepsPerChunk = kChunkInputs / kInputsPerStep;

  // Consecutive activations of one row, divided by the row's scale.
  struct Chunk {
    float values[kChunkInputs];
    // Only a row's first chunk has these two.
    float scale;
    float pair_sum;  // The sum of x0 * x1 over the row.
  };

  // Packs each chunk of `x` [count] into `to[chunk * stride]`, and pads the last one with zeros.
  [[gnu::flatten]] static void pack_row(const float* x, int64_t count, Chunk* to, int64_t stride) {
    constexpr uint32_t kExponentBits = 0x7f800000;
    const float rms = std::sqrt(sum_of_squares(x, count) / count + 1e-37f);
    const float scale = Vec(Words(splat(rms)) & kExponentBits)[0];
    const float inverse_scale = 1 / scale;
    Vec products[kChunkInputs / kLanes] = {};
    for (int64_t first = 0; first < count; first += kChunkInputs) {
      float* values = to[first / kChunkInputs * stride].values;
      unroll<kChunkInputs / kLanes>([&](int v) {
        const int64_t i = first + v * kLanes;
        prefetch(values + v * kLanes + 2 * sizeof(Chunk) / sizeof(float));
        prefetch(x + count + i);  // This is in the next row.
        const Vec scaled = load(x + i, count - i) * inverse_scale;
        store(values + v * kLanes, scaled);
        products[v] = multiply_add(scaled, odd_lanes_moved_down(scaled), products[v]);
      });
    }
    Vec total{};
    for (const Vec part : products) total += part;
    to->scale = scale;
    to->pair_sum = reduce_sum(lane_indices() % kInputsPerStep == 0 ? total : Vec{});
  }

  static int64_t prefetch_steps(int64_t bytes) { return ceil_div(bytes, kCacheLineBytes); }

  // A paired step holds two weights for each vector, two activations, and their two sums.
  static constexpr int max_vectors(int rows, int limit) {
    return max_tile_vectors(rows + 1, /*spare*/ 4, limit);
  }

  // Multiplies `x` [chunks, Rows] by `Vectors` vectors of `panels`, from `first_vector` on. A row
  // of `out` is kPairOutputs floats long.
  template <class Format, int Rows, int Vectors>
  [[gnu::flatten, gnu::noinline]] static void multiply(const Chunk* rows,
                                                       const Strip<Format>& panels,
                                                       int first_vector, Prefetcher& ahead,
                                                       float* out) {
    // Local copies can live in registers.
    Strip<Format> strip = panels.from(first_vector);
    Prefetcher prefetcher = ahead;
    Tile<float, Rows, Vectors> tile;
    for (const Chunk* x = rows; x < rows + strip.num_chunks * Rows; x += Rows) {
#pragma GCC unroll 1
      for (int input = 0; input < kChunkInputs; input += kInputsPerStep) {
        auto weights = [&](int v, int i) { return Format::decode(strip.weights_of(v), input + i); };
        Vec w0[Vectors];
        Vec w1[Vectors];
        unroll<Vectors>([&](int v) {
          w0[v] = load(weights(v, 0));
          w1[v] = load(weights(v, 1));
        });
        unroll<Rows>([&](int row) {
          const Vec x0 = splat(x[row].values[input]);
          const Vec x1 = splat(x[row].values[input + 1]);
          unroll<Vectors>([&](int v) {
            tile.sums[row][v] = Isa::add_product(tile.sums[row][v], x0 + w1[v], x1 + w0[v]);
          });
        });
#pragma GCC unroll 1  // If GCC unrolls this loop, it moves the sums between registers.
        for (int i = 2; i < kInputsPerStep; ++i)
          tile.accumulate([&](int row) { return x[row].values + input + i; },
                          [&](int v) { return weights(v, i); });
      }
      prefetcher.advance_one_chunk();
      strip.weights += Format::kChunkBytes;
    }
    ahead.address = prefetcher.address;
    tile.for_each_sum([&](int row, int v, Vec sum) {
      // The weights' own sums of w0 * w1 follow the scales of both halves.
      const Vec pair_sums = load(strip.scales_of(v) + 2 * strip.half_scales) + rows[row].pair_sum;
      const Vec scales = load(strip.scales_of(v)) * rows[row].scale;
      store(out + row * kPairOutputs + v * kLanes, (sum - pair_sums) * scales);
    });
  }

 private:
  // Returns a vector whose even lanes have the next lane's value.
  static Vec odd_lanes_moved_down(Vec v) {
    using Pairs = VectorOf<uint64_t, kLanes / 2>::Type;
    return Vec(Pairs(v) >> 32);
  }
};
