// The microkernel for FP8 codes. It multiplies in float32, so activations are not quantized.
#pragma once

#include "float_microkernel.h"

// Multiplies a tile of rows by a strip of unpacked blocks, and scales the sum over each group.
struct Fp8Microkernel : FloatMicrokernel<Float16> {
  // Each number of rows is compiled separately, and more rows were no faster.
  static constexpr int kTileRows = std::min(Isa::kFloatTileRows, 6);

  // One panel's block, unpacked.
  struct alignas(64) Block {
    LaneValues scales[2 * kBlockChunks];          // The scales, times kFp8InFloat16.
    Float16 values[kBlockInputs][kPanelOutputs];  // The codes, divided by kFp8InFloat16.

    float value(int64_t input, int64_t group, int64_t lane) const {
      return load(values[input] + lane / kLanes * kLanes)[lane % kLanes] * scales[group][lane];
    }
  };

  // Adds the product of `x` [chunks, Rows] and `Vectors` vectors of `strip` to `out`, whose rows
  // are kPairOutputs floats long.
  template <int Rows, int Vectors>
  static void accumulate(const PackedMatrix& matrix, const Chunk* x, BlockStrip<Block> strip,
                         Prefetcher& ahead, float* out) {
    multiply<Rows, Vectors>(x, strip, std::min(matrix.group_size, kChunkInputs), ahead, out);
  }

 private:
  // Each group's sum starts from zero, so the processor can work on several groups at once.
  template <int Rows, int Vectors>
  [[gnu::flatten, gnu::noinline]] static void multiply(const Chunk* chunks,
                                                       const BlockStrip<Block> strip,
                                                       uint64_t group_size, Prefetcher& ahead,
                                                       float* out) {
    constexpr int kInputsPerIteration = Rows <= 2 ? 8 : 1;  // Larger tiles would spill.
    const uint64_t num_inputs = strip.num_chunks * kChunkInputs;
    for (uint64_t first = 0, group = 0; first < num_inputs; first += group_size, ++group) {
      if (first % kChunkInputs == 0) ahead.advance_one_chunk();
      const float* x = chunks[first / kChunkInputs * Rows].values + first % kChunkInputs;
      const Float16* values = strip.blocks->values[first] + strip.first_lane;
      Tile<Float16, Rows, Vectors> tile;
#pragma GCC unroll 1
      for (const float* end = x + group_size; x < end; x += kInputsPerIteration) {
        unroll<kInputsPerIteration>([&](int i) {
          tile.accumulate([&](int row) { return x + row * kChunkInputs + i; },
                          [&](int v) { return strip.of_vector(values + i * kPanelOutputs, v); });
        });
        values += kInputsPerIteration * kPanelOutputs;
      }
      const float* scales = strip.blocks->scales[group] + strip.first_lane;
      out = opaque(out);
      tile.for_each_sum([&](int row, int v, Vec sum) {
        float* total = out + row * kPairOutputs + v * kLanes;
        store(total, multiply_add(sum, load(strip.of_vector(scales, v)), load(total)));
      });
    }
  }
};
