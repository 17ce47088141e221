// The block formats, which hold any QuantizedWeight (quantized.py) at about its size in a file.
//
// A panel is a row of blocks, each of 256 columns. A block has its scales and offsets first, and
// then its codes in chunks, so that a panel is one stream of memory. The last block may have fewer
// chunks. A block format provides:
//
// - Microkernel, whose Block type is the unpacked form of one panel's block;
// - `pack_chunk`, which writes one output's codes [kChunkInputs] into its lane of a chunk;
// - `unpack_factors` and `unpack_codes`, which fill in a Block without changing a value;
// - kHasRowKernel, which says whether the microkernel can multiply one row by packed codes.
#pragma once

#include "fp8_microkernel.h"
#include "grouped_microkernel.h"

// Returns the number of a block's groups. Their size is 16 or 32, whatever the file's is.
inline int groups_per_block(const PackedMatrix& matrix) {
  return matrix.group_size == kHalfChunk ? 2 * kBlockChunks : kBlockChunks;
}

// Multiplies `constant` and one or two `levels` into `products` [num_groups, lanes]. The first of
// two levels has one value for the whole block. The levels' values start at `from`, and the result
// is the address after them.
inline const char* multiply_levels(float constant, const FactorLevel* levels, int64_t num_levels,
                                   const char* from, LaneValues* products, int num_groups) {
  constexpr int kVectors = kPanelOutputs / kLanes;
  Vec of_block[kVectors];
  unroll<kVectors>([&](int v) { of_block[v] = splat(constant); });
  if (num_levels == 2) {
    dispatch_factor_dtype(levels->dtype, [&](auto zero) {
      const auto* values = reinterpret_cast<const decltype(zero)*>(from);
      unroll<kVectors>([&](int v) { of_block[v] *= load(values + v * kLanes); });
      from += kPanelOutputs * sizeof zero;
    });
  }
  const FactorLevel last = levels[num_levels - 1];
  dispatch_factor_dtype(last.dtype, [&](auto zero) {
    const auto* values = reinterpret_cast<const decltype(zero)*>(from);
    auto multiply = [&](int64_t index, int64_t group) {
      unroll<kVectors>([&](int v) {
        const Vec value = load(values + index * kPanelOutputs + v * kLanes);
        store(products[group] + v * kLanes, of_block[v] * value);
      });
    };
    if (last.count == num_groups) {
      for (int64_t first = 0; first < num_groups; first += kBlockChunks)
        unroll<kBlockChunks>([&](int index) { multiply(first + index, first + index); });
    } else {
      // The counts are powers of two, so a shift finds the value that covers a group.
      const int shift = __builtin_ctz(num_groups) - __builtin_ctz(last.count);
      for (int64_t group = 0; group < num_groups; ++group) multiply(group >> shift, group);
    }
    from += last.count * kPanelOutputs * sizeof zero;
  });
  return from;
}

// Unsigned codes of 4, 5, 6 or 8 bits, stored as codes.h describes.
struct IntegerBlocks {
  using Microkernel = GroupedMicrokernel;
  static constexpr bool kHasRowKernel = true;

  static void pack_chunk(const BlockLayout& layout, const uint8_t* codes, int64_t lane,
                         char* chunk) {
    uint32_t words[kWordsPerChunk];
    std::memcpy(words, codes, sizeof words);
    if (layout.bits == 8)
      for (uint32_t& word : words) word ^= layout.shift() * 0x01010101u;
    encode_chunk(layout.bits, words, lane, chunk);
  }

  // The zero code becomes part of the offsets, so that the microkernel needs no correction for it.
  [[gnu::flatten, gnu::noinline]] static void unpack_factors(const PackedMatrix& matrix,
                                                             const char* from,
                                                             Microkernel::Block& to) {
    const BlockLayout& layout = matrix.blocks;
    const int num_groups = groups_per_block(matrix);
    const FactorLevel* levels = layout.levels();
    from = multiply_levels(1, levels, layout.num_scale_levels, from, to.scales, num_groups);
    const bool has_offsets = layout.num_offset_levels > 0;
    if (has_offsets) {
      levels += layout.num_scale_levels;
      multiply_levels(1, levels, layout.num_offset_levels, from, to.offsets, num_groups);
    }
    const float zero_code = layout.zero_code - layout.shift();
    auto set_offsets = [&](auto stored) {
      for (int first = 0; first < num_groups; first += kBlockChunks) {
        unroll<kBlockChunks * kPanelOutputs / kLanes>([&](int v) {
          float* offset = to.offsets[first] + v * kLanes;
          store(offset, stored(offset) + -zero_code * load(to.scales[first] + v * kLanes));
        });
      }
    };
    if (!has_offsets) {
      set_offsets([](const float*) { return -Vec{}; });  // The compiler omits an addition of -0.
    } else if (zero_code != 0) {
      set_offsets([](const float* offset) { return load(offset); });
    }
  }

  [[gnu::flatten, gnu::noinline]] static void unpack_codes(const PackedMatrix& matrix,
                                                           const char* chunk, int64_t num_chunks,
                                                           Microkernel::Block& to) {
    dispatch_codes(matrix.blocks, [&](auto decoder) {
      for (int64_t index = 0; index < num_chunks; ++index, chunk += decoder.kBits * kPlaneBytes) {
        for (int lane = 0; lane < kPanelOutputs; lane += kLanes) {
          Words decoded[kWordsPerChunk];
          const auto* first_lane = reinterpret_cast<const uint32_t*>(chunk) + lane;
          unroll<kWordsPerChunk>(
              [&](int step) { decoded[step] = decoder.decode(first_lane, step); });
          unroll<kWordsPerChunk>(
              [&](int step) { write(to.codes[index][step] + lane, decoded[step]); });
        }
      }
    });
  }
};

// FP8 (e4m3) codes, which are unpacked to float16. A chunk is [2 halves, 16 columns, lanes], with
// the halves interleaved byte by byte, so that a shift and a mask separate them.
struct Fp8Blocks {
  using Microkernel = Fp8Microkernel;
  static constexpr bool kHasRowKernel = false;

  static void pack_chunk(const BlockLayout&, const uint8_t* codes, int64_t lane, char* chunk) {
    for (int column = 0; column < kChunkInputs; ++column)
      chunk[(column % kHalfChunk * kPanelOutputs + lane) * 2 + column / kHalfChunk] = codes[column];
  }

  [[gnu::flatten, gnu::noinline]] static void unpack_factors(const PackedMatrix& matrix,
                                                             const char* from,
                                                             Microkernel::Block& to) {
    const BlockLayout& layout = matrix.blocks;
    multiply_levels(kFp8InFloat16, layout.levels(), layout.num_scale_levels, from, to.scales,
                    groups_per_block(matrix));
  }

  [[gnu::flatten, gnu::noinline]] static void unpack_codes(const PackedMatrix&, const char* chunk,
                                                           int64_t num_chunks,
                                                           Microkernel::Block& to) {
    for (int64_t index = 0; index < num_chunks; ++index, chunk += 8 * kPlaneBytes) {
      Float16* first_half = to.values[index * kChunkInputs];
      Float16* second_half = to.values[index * kChunkInputs + kHalfChunk];
      for (int i = 0; i < kHalfChunk * kPanelOutputs; i += 2 * kLanes) {
        const auto pairs = read<VectorOf<uint16_t, 2 * kLanes>::Type>(chunk + 2 * i);
        write(first_half + i, fp8_as_float16<2 * kLanes>(pairs << 8));
        write(second_half + i, fp8_as_float16<2 * kLanes>(pairs));
      }
    }
  }
};
