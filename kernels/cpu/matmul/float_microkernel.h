// The microkernel for weights that decode to floats.
#pragma once

#include "panels.h"

// Multiplies a tile of rows by a strip of weights. T is the type that Tile (tile.h) reads.
template <class T>
struct FloatMicrokernel {
  static constexpr int kTileRows = Isa::kFloatTileRows;
  static constexpr int kStepsPerChunk = kChunkInputs / kTermsPerLane<T>;

  // Consecutive activations of one row, in the type that Tile broadcasts.
  struct Chunk {
    LeftOperand<T> values[kChunkInputs];
  };

  // Converts `x` [count], and pads it with zeros.
  static void pack_chunk(const float* x, int64_t count, Chunk& to) {
    convert(x, count, to.values, kChunkInputs);
  }

  // Every step prefetches, however few bytes it has to cover.
  static int64_t prefetch_steps(int64_t) { return kStepsPerChunk; }

  static constexpr int max_vectors(int rows, int limit) {
    return max_tile_vectors(rows, Isa::kFloatSpareRegisters, limit);
  }

  // Multiplies `x` [chunks, Rows] by `Vectors` vectors of `panels`, from `first_vector` on. A row
  // of `out` is kPairOutputs floats long.
  template <class Format, int Rows, int Vectors>
  [[gnu::flatten, gnu::noinline]] static void multiply(const Chunk* x, const Strip<Format>& panels,
                                                       int first_vector, Prefetcher& ahead,
                                                       float* out) {
    // Local copies can live in registers.
    Strip<Format> strip = panels.from(first_vector);
    Prefetcher prefetcher = ahead;
    Tile<T, Rows, Vectors> tile;
    for (const Chunk* end = x + strip.num_chunks * Rows; x < end; x += Rows) {
#pragma GCC unroll 1  // If GCC unrolls this loop, it runs out of registers.
      for (int step = 0; step < kStepsPerChunk; ++step) {
        tile.accumulate([&](int row) { return x[row].values + step * kTermsPerLane<T>; },
                        [&](int v) { return Format::decode(strip.weights_of(v), step); });
        prefetcher.step();
      }
      strip.weights += Format::kChunkBytes;
    }
    ahead.address = prefetcher.address;
    tile.for_each_sum(
        [&](int row, int v, Vec sum) { store(out + row * kPairOutputs + v * kLanes, sum); });
  }
};
