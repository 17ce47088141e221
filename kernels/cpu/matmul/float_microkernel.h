// The microkernel for weights that decode to floats.
#pragma once

#include "panels.h"

// Multiplies a tile of rows by a strip of weights. T is the type that Tile (tile.h) reads.
template <class T>
struct FloatMicrokernel {
  static constexpr int kTileRows = Isa::kFloatTileRows;
  static constexpr int kStepsPerChunk = kChunkInputs / kTermsPerLane<T>;
  static constexpr int kPrefetchesPerChunk = kStepsPerChunk;

  // Consecutive activations of one row, in the type that Tile broadcasts.
  struct Chunk {
    LeftOperand<T> values[kChunkInputs];
  };

  // Converts `x` [count], and pads it with zeros.
  static void pack_chunk(const float* x, int64_t count, Chunk& to) {
    convert(x, count, to.values, kChunkInputs);
  }

  static constexpr int max_vectors(int rows, int limit) {
    return max_tile_vectors(rows, Isa::kFloatSpareRegisters, limit);
  }

  // Multiplies `x` [chunks, Rows] by the strip. A row of `out` is kPairOutputs floats long.
  template <class Format, int Rows, int Vectors>
  [[gnu::flatten, gnu::noinline]] static void multiply(const Chunk* x, Strip strip,
                                                       Prefetcher prefetcher, float* out) {
    Tile<T, Rows, Vectors> tile;
    for (const Chunk* end = x + strip.num_chunks * Rows; x < end; x += Rows) {
#pragma GCC unroll 1  // If GCC unrolls this loop, it runs out of registers.
      for (int step = 0; step < kStepsPerChunk; ++step) {
        tile.accumulate(
            [&](int row) { return x[row].values + step * kTermsPerLane<T>; },
            [&](int v) { return Format::decode(strip.chunk_of(v), step, strip.lane_of(v)); });
        prefetcher.step();
      }
      strip.chunk += Format::kChunkBytes;
    }
    tile.for_each_sum(
        [&](int row, int v, Vec sum) { store(out + row * kPairOutputs + v * kLanes, sum); });
  }
};
