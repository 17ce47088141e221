// The microkernel for weights that decode to int8, which multiplies in integers.
//
// Each chunk of 32 activations is quantized to int8 with a scale of its own. So an outlier costs
// precision only in its 31 neighbours, and no row affects another. A chunk's integer sum is exact.
// It is multiplied by the chunk's scale, and the sum over a weight group by the group's scale.
//
// Each output vector of a tile has two registers: the chunk's integer sum and the group's float
// sum. The total over the groups changes rarely, so it stays in the result.
#pragma once

#include "panels.h"

// Multiplies a tile of rows by a strip of weights.
struct Int8Microkernel {
  static constexpr int kTileRows = Isa::kInt8TileRows;
  static constexpr int kInputsPerStep = 4;  // Isa::dot_int8 takes four bytes in each lane.
  static constexpr int kStepsPerChunk = kChunkInputs / kInputsPerStep;
  static constexpr int kPrefetchedGroups = 4;  // How far ahead the weights' scales are prefetched.

  // Consecutive activations of one row, quantized with one scale.
  struct Chunk {
    int8_t values[kChunkInputs];
    float scale;
    int32_t offset_correction;  // A sum starts from this value, which cancels Isa::kWeightOffset.
  };

  // Quantizes `x` [count], and pads it with zeros.
  static void pack_chunk(const float* x, int64_t count, Chunk& to) {
    const Quantized quantized =
        quantize_int8<Isa::kLimitsPairSums>(x, count, to.values, kChunkInputs);
    to.scale = quantized.scale;
    // The product is unsigned because the sum is arbitrary for a chunk that is not finite.
    to.offset_correction = -Isa::kWeightOffset * uint32_t(quantized.sum);
  }

  // Loads are scarcer here than for floats, so a chunk prefetches only as often as `bytes` need.
  static int64_t prefetch_steps(int64_t bytes) { return ceil_div(bytes, kCacheLineBytes); }

  static constexpr int max_vectors(int rows, int limit) {
    return max_tile_vectors(2 * rows, Isa::kInt8SpareRegisters, limit);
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
    auto for_each_sum = [](auto body) {
      unroll<Rows>([&](int row) { unroll<Vectors>([&](int v) { body(row, v); }); });
    };
    auto total = [&](int row, int v) { return out + row * kPairOutputs + v * kLanes; };

    for_each_sum([&](int row, int v) { store(total(row, v), Vec{}); });
    for (int64_t num_left = strip.num_chunks; num_left > 0; num_left -= strip.chunks_per_group) {
      Vec group_sums[Rows][Vectors] = {};
      const Chunk* group_end = x + std::min(strip.chunks_per_group, num_left) * Rows;
      do {
        const char* chunks[Vectors];
        unroll<Vectors>([&](int v) { chunks[v] = opaque(strip.weights_of(v)); });
        Ints sums[Rows][Vectors];
        for_each_sum([&](int row, int v) {
          sums[row][v] = Ints{} + (Isa::kWeightOffset ? x[row].offset_correction : 0);
        });
        unroll<kStepsPerChunk>([&](int step) {
          Ints weights[Vectors];
          unroll<Vectors>([&](int v) { weights[v] = Format::decode(chunks[v], step); });
          for_each_sum([&](int row, int v) {
            const int8_t* activations = x[row].values + step * kInputsPerStep;
            sums[row][v] = Isa::dot_int8(sums[row][v], weights[v], activations);
          });
          if (step == 0 || step < prefetcher.steps_per_chunk) prefetcher.step();
        });
        for_each_sum([&](int row, int v) {
          const Vec sum = __builtin_convertvector(sums[row][v], Vec);
          group_sums[row][v] = Isa::add_product(group_sums[row][v], sum, splat(x[row].scale));
        });
        strip.weights += Format::kChunkBytes;
        x += Rows;
      } while (x < group_end);

      out = opaque(out);
      for_each_sum([&](int row, int v) {
        const Vec before = load(total(row, v));
        store(total(row, v), multiply_add(group_sums[row][v], load(strip.scales_of(v)), before));
      });
      // The next panel's scales follow these, so this also serves panels that have one group.
      prefetch(strip.scales + kPrefetchedGroups * kPanelOutputs);
      prefetch(strip.scales + kPrefetchedGroups * kPanelOutputs + strip.half_scales);
      strip.scales += kPanelOutputs;
    }
    ahead.address = prefetcher.address;
  }
};
