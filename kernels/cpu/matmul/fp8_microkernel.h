// The microkernel for FP8 codes. It multiplies in float32, so activations are not quantized.
#pragma once

#include "float_microkernel.h"

// Multiplies a tile of rows by a strip of unpacked blocks, and scales the sum over each group.
struct Fp8Microkernel : FloatMicrokernel<Float16> {
  // One panel's block.
  struct alignas(64) Block {
    Float16 values[kBlockInputs][kPanelOutputs];  // The codes, divided by kFp8InFloat16.
    LaneValues scales[2 * kBlockChunks];

    float value(int64_t input, int64_t group, int64_t lane) const {
      const Vec codes = load(values[input] + lane / kLanes * kLanes) * kFp8InFloat16;
      return codes[lane % kLanes] * scales[group][lane];
    }
  };

  // Adds the product of `x` [chunks, Rows] and `Vectors` vectors of `strip` to `out`, whose rows
  // are kPairOutputs floats long.
  template <int Rows, int Vectors>
  static void accumulate(const PackedMatrix& matrix, const Chunk* x, BlockStrip<Block> strip,
                         float* out) {
    const int64_t num_inputs = strip.num_chunks * kChunkInputs;
    const int64_t inputs_per_scale = std::min(matrix.group_size, kChunkInputs);
    for (int64_t first = 0; first < num_inputs; first += matrix.group_size) {
      const int64_t end = std::min(first + matrix.group_size, num_inputs);
      multiply<Rows, Vectors>(x, strip, first, end, first / inputs_per_scale, out);
    }
  }

 private:
  // Adds the products of the inputs from `first` to `end`, which have one scale.
  template <int Rows, int Vectors>
  [[gnu::flatten, gnu::noinline]] static void multiply(const Chunk* chunks,
                                                       const BlockStrip<Block> strip,
                                                       uint64_t first, uint64_t end, int64_t group,
                                                       float* out) {
    Tile<Float16, Rows, Vectors> tile;
#pragma GCC unroll 1
    for (uint64_t input = first; input < end; ++input) {
      const float* x = opaque(chunks[input / kChunkInputs * Rows].values + input % kChunkInputs);
      tile.accumulate([&](int row) { return x + row * kChunkInputs; },
                      [&](int v) { return strip.block_of(v).values[input] + strip.lane_of(v); });
    }
    tile.for_each_sum([&](int row, int v, Vec sum) {
      const Vec scale = load(strip.block_of(v).scales[group] + strip.lane_of(v));
      float* total = out + row * kPairOutputs + v * kLanes;
      store(total, multiply_add(sum * kFp8InFloat16, scale, load(total)));
    });
  }
};
