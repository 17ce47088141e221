// The microkernel for integer codes with a scale and an offset for each group of 16 or 32 inputs.
//
// Activations are quantized as for int8_microkernel.h. A group's integer sum is exact, and gives
//
//   sum(x * weight) = x's scale * sum(x's integers * code) * scale + sum(x) * offset.
//
// Each output vector of a tile has two registers: the group's integer sum and the float total.
#pragma once

#include "codes.h"

// Multiplies a tile of rows by a strip of blocks.
struct GroupedMicrokernel {
  static constexpr int kTileRows = Isa::kInt8TileRows;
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

  // One panel's block, unpacked. A code is as Isa::dot_int8 takes it, signed or not.
  struct alignas(64) Block {
    using Code = std::conditional_t<Isa::kWeightOffset == 0, int8_t, uint8_t>;

    LaneValues scales[2 * kBlockChunks];
    LaneValues offsets[2 * kBlockChunks];
    uint32_t codes[kBlockChunks][kStepsPerChunk][kPanelOutputs];  // A word has four codes.

    float value(int64_t input, int64_t group, int64_t lane) const {
      const int64_t step = input % kChunkInputs / kInputsPerStep;
      const Code code = codes[input / kChunkInputs][step][lane] >> input % kInputsPerStep * 8;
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
    return max_tile_vectors(2 * rows, Isa::kInt8SpareRegisters, limit);
  }

  // Adds the product of `x` [chunks, Rows] and `Vectors` vectors of `strip` to `out`, whose rows
  // are kPairOutputs floats long.
  template <int Rows, int Vectors>
  static void accumulate(const PackedMatrix& matrix, const Chunk* x, BlockStrip<Block> strip,
                         Prefetcher& ahead, float* out) {
    const uint32_t* codes = strip.blocks->codes[0][0] + strip.first_lane;
    dispatch_steps(matrix, [&](auto steps) {
      constexpr int kSteps = decltype(steps)::value;
      const UnpackedCodes unpacked;
      if constexpr (Isa::kHasNarrowDot) {
        if (fits_16_bits(kSteps, matrix.blocks.max_code))
          return multiply<Rows, Vectors, kSteps, true>(x, strip, unpacked, codes, ahead, out);
      }
      multiply<Rows, Vectors, kSteps, false>(x, strip, unpacked, codes, ahead, out);
    });
  }

  // Does the same for one row and one panel, whose `codes` are still packed.
  static void accumulate_row(const PackedMatrix& matrix, const Chunk* x, BlockStrip<Block> strip,
                             const uint32_t* codes, Prefetcher& ahead, float* out) {
    dispatch_codes(matrix.blocks, [&](auto decoder) {
      dispatch_steps(matrix, [&](auto steps) {
        constexpr int kSteps = decltype(steps)::value;
        constexpr bool kIsNarrow =
            Isa::kHasNarrowDot && fits_16_bits(kSteps, decltype(decoder)::kMaxCode);
        multiply<1, kPanelOutputs / kLanes, kSteps, kIsNarrow>(x, strip, decoder, codes, ahead,
                                                               out);
      });
    });
  }

 private:
  // The codes of a Block.
  struct UnpackedCodes : PlainCodes<8> {};

  // Calls `body` with the number of steps in a group, as a compile-time constant.
  template <class Body>
  static void dispatch_steps(const PackedMatrix& matrix, Body body) {
    if (matrix.group_size == kHalfChunk) return body(std::integral_constant<int, 4>{});
    body(std::integral_constant<int, 8>{});
  }

  // A step adds at most 128 times the largest code to a sum of 16 bits.
  static constexpr bool fits_16_bits(int steps, int64_t max_code) { return steps * max_code < 256; }

  // A group has `Steps` steps. `IsNarrow` says whether it is summed in 16 bits. `codes` is the
  // first output's lane in the first chunk.
  template <int Rows, int Vectors, int Steps, bool IsNarrow, class Decoder>
  [[gnu::flatten, gnu::noinline]] static void multiply(const Chunk* x,
                                                       const BlockStrip<Block> strip,
                                                       const Decoder decoder, const uint32_t* codes,
                                                       Prefetcher& ahead, float* out) {
    constexpr int kGroupsPerChunk = kStepsPerChunk / Steps;
    constexpr int64_t kOffsetsAfterScales = sizeof(Block::scales) / sizeof(float);
    const float* scales = strip.blocks->scales[0] + strip.first_lane;
    auto for_each_sum = [](auto body) {
      unroll<Rows>([&](int row) { unroll<Vectors>([&](int v) { body(row, v); }); });
    };
    auto place_of = [&](int row, int v) { return out + row * kPairOutputs + v * kLanes; };

    Prefetcher prefetcher = ahead;  // A local copy can live in registers.
    Vec totals[Rows][Vectors];
    for_each_sum([&](int row, int v) { totals[row][v] = load(place_of(row, v)); });
#pragma GCC unroll 1
    for (const Chunk* end = x + strip.num_chunks * Rows; x < end; x += Rows) {
      if constexpr (std::is_same_v<Decoder, UnpackedCodes>) {
        prefetcher.advance_one_chunk();
      } else {
        prefetcher.long_step<Decoder::kBits + 1>();  // One line is for the factors.
      }
      unroll<kGroupsPerChunk>([&](int group) {
        Ints sums[Rows][Vectors];
        for_each_sum([&](int row, int v) { sums[row][v] = Isa::zero_sums(); });
        unroll<Steps>([&](int step_of_group) {
          const int step = group * Steps + step_of_group;
          Ints weights[Vectors];
          unroll<Vectors>(
              [&](int v) { weights[v] = Ints(decoder.decode(strip.of_vector(codes, v), step)); });
          for_each_sum([&](int row, int v) {
            const int8_t* activations = x[row].values + step * kInputsPerStep;
            Ints& sum = sums[row][v];
            if constexpr (IsNarrow) {
              sum = Isa::dot_int8_narrow(sum, weights[v], splat_bytes(activations));
            } else {
              sum = Isa::dot_int8(sum, weights[v], activations);
            }
          });
        });

        // `opaque` keeps the compiler from loading the factors early, which would spill sums.
        for_each_sum([&](int row, int v) {
          Ints sum = sums[row][v];
          if constexpr (IsNarrow) sum = Isa::widen_sums(sum);
          if (v == 0) x = opaque(x);
          const Vec product = __builtin_convertvector(sum, Vec) * x[row].scale;
          totals[row][v] =
              Isa::add_product(totals[row][v], product, load(strip.of_vector(scales, v)));
        });
        const float* offsets = opaque(scales + kOffsetsAfterScales);
        for_each_sum([&](int row, int v) {
          const float x_sum = kGroupsPerChunk == 1 ? x[row].sum : x[row].half_sums[group];
          totals[row][v] =
              Isa::add_product(totals[row][v], splat(x_sum), load(strip.of_vector(offsets, v)));
        });
        scales = opaque(scales + kPanelOutputs);
      });
      codes = opaque(codes + Decoder::kBits * kPanelOutputs);
    }
    ahead.address = prefetcher.address;
    out = opaque(out);
    for_each_sum([&](int row, int v) { store(place_of(row, v), totals[row][v]); });
  }
};
