// The block formats, which hold any QuantizedWeight (quantized.py) at about its size in a file.
//
// A panel is a row of blocks, each of 256 columns. A block has its scales and offsets first, and
// then its codes in chunks, so that a panel is one stream of memory. The last block may have fewer
// chunks. A block format provides:
//
// - Microkernel, whose Block type is the unpacked form of one panel's block;
// - `pack_chunk`, which writes one output's codes [kChunkInputs] into its lane of a chunk;
// - `unpack`, which turns a block into a Microkernel::Block without changing a value.
#pragma once

#include "fp8_microkernel.h"
#include "grouped_microkernel.h"

// A chunk of codes has one plane for each bit of a code. A plane has a word for each lane.
constexpr int64_t kPlaneBytes = kPanelOutputs * sizeof(uint32_t);
constexpr int kWordsPerChunk = kChunkInputs / sizeof(uint32_t);  // Of one output's unpacked codes.

// Blocks are read in bursts, so they are prefetched further ahead than weights that stream evenly.
#ifndef PF
#define PF 4096
#endif
constexpr int64_t kBlockPrefetchBytes = PF;

// Returns the number of a block's groups. Their size is 16 or 32, whatever the file's is.
inline int groups_per_block(const PackedMatrix& matrix) {
  return matrix.group_size == kHalfChunk ? 2 * kBlockChunks : kBlockChunks;
}

// Multiplies out the levels from `begin` to `end` into `products` [groups, lanes]. Their values
// start at `from`, and the result is the address after them.
inline const char* multiply_levels(const FactorLevel* begin, const FactorLevel* end,
                                   const char* from, int num_groups, LaneValues* products) {
  for (const FactorLevel* level = begin; level < end; ++level) {
    const int shift = __builtin_ctz(num_groups) - __builtin_ctz(level->count);
    dispatch_factor_dtype(level->dtype, [&](auto zero) {
      const auto* values = reinterpret_cast<const decltype(zero)*>(from);
      for (int group = 0; group < num_groups; ++group) {
        for (int lane = 0; lane < kPanelOutputs; lane += kLanes) {
          const Vec value = load(values + (group >> shift) * kPanelOutputs + lane);
          float* product = products[group] + lane;
          store(product, level == begin ? value : value * load(product));
        }
      }
      from += level->count * kPanelOutputs * sizeof zero;
    });
  }
  return from;
}

// The next two prefetch as many bytes as a part of a block has, some way after that part.
inline void prefetch_factors(const BlockLayout& layout, const char* block) {
  for (int64_t byte = 0; byte < layout.factor_bytes; byte += kCacheLineBytes)
    prefetch(block + kBlockPrefetchBytes + byte);
}

template <int Planes>
void prefetch_planes(const char* chunk) {
  unroll<Planes>([&](int plane) { prefetch(chunk + kBlockPrefetchBytes + plane * kPlaneBytes); });
}

// Unsigned codes of 4, 5, 6 or 8 bits. Word s of an output's chunk is the codes of step s.
//
// With 8 bits, plane s is word s. Otherwise planes 0 to 3 have the low four bits of two words each,
// and the planes after them have the remaining bits of eight words (5 bits) or of four (6 bits).
struct IntegerBlocks {
  using Microkernel = GroupedMicrokernel;

  static void pack_chunk(int64_t bits, const uint8_t* codes, int64_t lane, char* chunk) {
    uint32_t words[kWordsPerChunk];
    std::memcpy(words, codes, sizeof words);
    uint32_t planes[8] = {};
    for (int step = 0; step < kWordsPerChunk; ++step) {
      if (bits == 8) {
        planes[step] = words[step];
        continue;
      }
      planes[step / 2] |= (words[step] & 0x0f0f0f0f) << (step % 2 * 4);
      if (bits == 5) planes[4] |= (words[step] >> 4 & 0x01010101) << step;
      if (bits == 6) planes[4 + step / 4] |= (words[step] >> 4 & 0x03030303) << (step % 4 * 2);
    }
    for (int plane = 0; plane < bits; ++plane)
      write(chunk + plane * kPlaneBytes + lane * sizeof(uint32_t), planes[plane]);
  }

  [[gnu::flatten, gnu::noinline]] static void unpack(const PackedMatrix& matrix, const char* from,
                                                     int64_t num_chunks, Microkernel::Block& to) {
    const BlockLayout& layout = matrix.blocks;
    // An instruction set that takes signed weights needs the large codes moved down by 128.
    const uint8_t shift = layout.max_code > 127 ? 128 - Isa::kWeightOffset : 0;
    unpack_factors(matrix, from, layout.zero_code - shift, to);

    const char* codes = from + layout.factor_bytes;
    const uint32_t flip = shift * 0x01010101u;
    auto unchanged = [](Words words) { return words; };
    if (layout.table) {
      const Words table = Isa::load_byte_table(layout.table) ^ flip;
      unpack_codes<4>(codes, num_chunks, to, [&](Words w) { return Isa::look_up(table, w); });
    } else if (layout.bits == 4) {
      unpack_codes<4>(codes, num_chunks, to, unchanged);
    } else if (layout.bits == 5) {
      unpack_codes<5>(codes, num_chunks, to, unchanged);
    } else if (layout.bits == 6) {
      unpack_codes<6>(codes, num_chunks, to, unchanged);
    } else {
      unpack_codes<8>(codes, num_chunks, to, [&](Words words) { return words ^ flip; });
    }
  }

 private:
  // `zero_code` becomes part of the offsets, so that the microkernel needs no correction for it.
  static void unpack_factors(const PackedMatrix& matrix, const char* from, float zero_code,
                             Microkernel::Block& to) {
    const BlockLayout& layout = matrix.blocks;
    prefetch_factors(layout, from);
    const int num_groups = groups_per_block(matrix);
    const FactorLevel* offsets = layout.levels() + layout.num_scale_levels;
    from = multiply_levels(layout.levels(), offsets, from, num_groups, to.scales);
    multiply_levels(offsets, offsets + layout.num_offset_levels, from, num_groups, to.offsets);
    const bool has_offsets = layout.num_offset_levels > 0;
    if (has_offsets && zero_code == 0) return;
    for (int group = 0; group < num_groups; ++group) {
      for (int lane = 0; lane < kPanelOutputs; lane += kLanes) {
        float* offset = to.offsets[group] + lane;
        const Vec stored = has_offsets ? load(offset) : Vec{};
        store(offset, stored - zero_code * load(to.scales[group] + lane));
      }
    }
  }

  // `translate` turns a vector of stored codes into those that the microkernel multiplies by.
  template <int Bits, class Translate>
  static void unpack_codes(const char* chunk, int64_t num_chunks, Microkernel::Block& to,
                           Translate translate) {
    for (int64_t index = 0; index < num_chunks; ++index, chunk += Bits * kPlaneBytes) {
      prefetch_planes<Bits>(chunk);
      for (int lane = 0; lane < kPanelOutputs; lane += kLanes) {
        Words planes[Bits];
        unroll<Bits>([&](int plane) {
          planes[plane] = read<Words>(chunk + plane * kPlaneBytes + lane * sizeof(uint32_t));
        });
        unroll<kWordsPerChunk>([&](int step) {
          write(to.codes[index][step][lane], translate(codes_of_step<Bits>(planes, step)));
        });
      }
    }
  }

  template <int Bits>
  static Words codes_of_step(const Words* planes, int step) {
    if constexpr (Bits == 8) return planes[step];
    // Moves the bits of each byte that start at `bit`, so that they start at bit 4.
    auto move_to_bit_4 = [](Words w, int bit) { return bit < 4 ? w << (4 - bit) : w >> (bit - 4); };
    Words codes = planes[step / 2] >> (step % 2 * 4) & 0x0f0f0f0f;
    if constexpr (Bits == 5) codes |= move_to_bit_4(planes[4], step) & 0x10101010;
    if constexpr (Bits == 6)
      codes |= move_to_bit_4(planes[4 + step / 4], step % 4 * 2) & 0x30303030;
    return codes;
  }
};

// FP8 (e4m3) codes, which are unpacked to float16. A chunk is [2 halves, 16 columns, lanes], with
// the halves interleaved byte by byte, so that a shift and a mask separate them.
struct Fp8Blocks {
  using Microkernel = Fp8Microkernel;

  static void pack_chunk(int64_t, const uint8_t* codes, int64_t lane, char* chunk) {
    for (int column = 0; column < kChunkInputs; ++column)
      chunk[(column % kHalfChunk * kPanelOutputs + lane) * 2 + column / kHalfChunk] = codes[column];
  }

  [[gnu::flatten, gnu::noinline]] static void unpack(const PackedMatrix& matrix, const char* from,
                                                     int64_t num_chunks, Microkernel::Block& to) {
    const BlockLayout& layout = matrix.blocks;
    const FactorLevel* end = layout.levels() + layout.num_scale_levels;
    prefetch_factors(layout, from);
    multiply_levels(layout.levels(), end, from, groups_per_block(matrix), to.scales);

    const char* chunk = from + layout.factor_bytes;
    for (int64_t index = 0; index < num_chunks; ++index, chunk += 8 * kPlaneBytes) {
      prefetch_planes<8>(chunk);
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
