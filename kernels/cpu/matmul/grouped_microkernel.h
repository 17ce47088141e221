// The microkernel for integer codes with a scale and an offset for each group of 16 or 32 inputs.
//
// Activations are quantized as for int8_microkernel.h. A group's integer sum is exact, and gives
//
//   sum(x * weight) = x's scale * sum(x's integers * code) * scale + sum(x) * offset.
#pragma once

#include "panels.h"

// Multiplies a tile of rows by a strip of unpacked blocks. All the registers hold integer sums, and
// the totals stay in the L1 cache.
struct GroupedMicrokernel {
  static constexpr int kTileRows = Isa::kGroupedTileRows;
  static constexpr int kInputsPerStep = 4;  // Isa::dot_int8 takes four bytes in each lane.
  static constexpr int kStepsPerChunk = kChunkInputs / kInputsPerStep;

  // Consecutive activations of one row, quantized with one scale. The sums are of the quantized
  // values, so that an offset cancels exactly what it should.
  struct Chunk {
    int8_t values[kChunkInputs];
    float scale;
    float sum;
    float half_sums[2];
  };

  // One panel's block. A code is as Isa::dot_int8 takes it, signed or not.
  struct alignas(64) Block {
    using Code = std::conditional_t<Isa::kWeightOffset == 0, int8_t, uint8_t>;

    Code codes[kBlockChunks][kStepsPerChunk][kPanelOutputs][kInputsPerStep];
    LaneValues scales[2 * kBlockChunks];
    LaneValues offsets[2 * kBlockChunks];

    float value(int64_t input, int64_t group, int64_t lane) const {
      const int64_t step = input % kChunkInputs / kInputsPerStep;
      const Code code = codes[input / kChunkInputs][step][lane][input % kInputsPerStep];
      // In a double the product is exact, so that only the result is rounded.
      return double(scales[group][lane]) * code + offsets[group][lane];
    }
  };

  // Quantizes `x` [count], and pads it with zeros.
  static void pack_chunk(const float* x, int64_t count, Chunk& to) {
    const Quantized quantized =
        quantize_int8<Isa::kLimitsPairSums>(x, count, to.values, kChunkInputs);
    Vec first_half{};
    for (int i = 0; i < kHalfChunk; i += kLanes) first_half += load(to.values + i);
    const float first_sum = reduce_sum(first_half);
    to.scale = quantized.scale;
    to.sum = quantized.scale * quantized.sum;
    to.half_sums[0] = quantized.scale * first_sum;
    to.half_sums[1] = quantized.scale * (quantized.sum - first_sum);
  }

  static constexpr int max_vectors(int rows, int limit) {
    return max_tile_vectors(rows, Isa::kInt8SpareRegisters, limit);
  }

  // Adds the product of `x` [chunks, Rows] and `Vectors` vectors of `strip` to `out`, whose rows
  // are kPairOutputs floats long.
  template <int Rows, int Vectors>
  static void accumulate(const PackedMatrix& matrix, const Chunk* x, BlockStrip<Block> strip,
                         float* out) {
    auto run = [&](auto steps) {
      constexpr int kSteps = decltype(steps)::value;
      if constexpr (Isa::kHasNarrowDot) {
        // A step adds at most 128 times the largest code to a sum of 16 bits.
        if (kSteps * matrix.blocks.max_code < 256)
          return multiply<Rows, Vectors, kSteps, true>(x, strip, out);
      }
      multiply<Rows, Vectors, kSteps, false>(x, strip, out);
    };
    if (matrix.group_size == kHalfChunk) return run(std::integral_constant<int, 4>{});
    run(std::integral_constant<int, 8>{});
  }

 private:
  // A group has `Steps` steps. `IsNarrow` says whether it is summed in 16 bits.
  template <int Rows, int Vectors, int Steps, bool IsNarrow>
  [[gnu::flatten, gnu::noinline]] static void multiply(const Chunk* chunks,
                                                       const BlockStrip<Block> strip, float* out) {
    constexpr int kGroupsPerChunk = kStepsPerChunk / Steps;
    constexpr int64_t kStepBytes = kPanelOutputs * kInputsPerStep;
    // A vector's place in the blocks is a constant distance from these.
    const auto* codes = strip.blocks->codes[0][0][strip.first_lane];
    const float* scales = strip.blocks->scales[0] + strip.first_lane;
    constexpr int64_t kOffsetsAfterScales = sizeof(Block::scales) / sizeof(float);
    auto bytes_to = [](int v) {
      return v * kLanes / kPanelOutputs * sizeof(Block) + v * kLanes % kPanelOutputs * 4;
    };

#pragma GCC unroll 1
    for (uint64_t group = 0; group < uint64_t(strip.num_chunks * kGroupsPerChunk); ++group) {
      const Chunk* x = opaque(chunks + group / kGroupsPerChunk * Rows);
      const uint64_t half = group % kGroupsPerChunk;
      Ints sums[Rows][Vectors] = {};
      unroll<Steps>([&](int step) {
        Ints weights[Vectors];
        unroll<Vectors>(
            [&](int v) { weights[v] = read<Ints>(codes + bytes_to(v) + step * kStepBytes); });
        unroll<Rows>([&](int row) {
          const int8_t* activations = x[row].values + half * kHalfChunk + step * kInputsPerStep;
          unroll<Vectors>([&](int v) {
            if constexpr (IsNarrow) {
              sums[row][v] =
                  Isa::dot_int8_narrow(sums[row][v], weights[v], splat_bytes(activations));
            } else {
              sums[row][v] = Isa::dot_int8(sums[row][v], weights[v], activations);
            }
          });
        });
      });

      out = opaque(out);
      unroll<Vectors>([&](int v) {
        const float* own_scales = scales + bytes_to(v) / sizeof(float);
        const Vec scale = load(own_scales);
        const Vec offset = load(own_scales + kOffsetsAfterScales);
        x = opaque(x);
        unroll<Rows>([&](int row) {
          Ints sum = sums[row][v];
          if constexpr (IsNarrow) sum = Isa::widen_sums(sum);
          const Vec product = __builtin_convertvector(sum, Vec) * x[row].scale;
          const float x_sum = kGroupsPerChunk == 1 ? x[row].sum : x[row].half_sums[half];
          float* total = out + row * kPairOutputs + v * kLanes;
          store(total, load(total) + Isa::add_product(offset * x_sum, product, scale));
        });
      });
      codes = opaque(codes + Steps * kStepBytes);
      scales = opaque(scales + kPanelOutputs);
    }
  }
};
