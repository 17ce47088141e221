// The packed layout of a weight matrix, and the views through which a microkernel reads it.
//
// A panel is the contiguous weights of 16 outputs, in chunks of 32 inputs. These chunks have
// nothing to do with chunked prefill. The format (formats.h) decides how the bytes of one chunk are
// arranged. A matrix's outputs are cut into two halves, and each half is padded to whole panels.
//
// The multiplication reads a pair of panels at a time, one from each half. A core's prefetcher
// reads up to 50% more bytes a second from two distant streams than from one. And in a gated MLP
// the halves are the gate and the up projection, so a pair has both operands of the activation.
#pragma once

#include "../kernel.h"

constexpr int64_t kPanelOutputs = 16;
constexpr int64_t kPairOutputs = 2 * kPanelOutputs;
constexpr int64_t kChunkInputs = 32;              // It is ACTIVATION_GROUP_SIZE in int8.py.
constexpr int64_t kHalfChunk = kChunkInputs / 2;  // It is MIN_GROUP_SIZE in quantized.py.
constexpr int kBlockChunks = 8;
constexpr int64_t kBlockInputs = kBlockChunks * kChunkInputs;

using LaneValues = float[kPanelOutputs];  // A number for each output of a panel.

// One level of a block's scales or offsets. Its values are [count, lanes].
struct FactorLevel {
  DType dtype;
  int64_t count;  // A power of two.
};

// What the block formats (blocks.h) need to know of a matrix.
struct BlockLayout {
  int64_t bits;
  const uint8_t* table;  // [16]: the code that each stored code stands for, or null.
  int64_t zero_code;     // The code whose value is the offset alone.
  int64_t max_code;
  const int64_t* level_words;  // The FactorLevels of the scales, and then those of the offsets.
  int64_t num_scale_levels;
  int64_t num_offset_levels;
  int64_t factor_bytes;  // The size of all the levels in a block, padded to whole cache lines.
  FIELDS(bits, table, zero_code, max_code, level_words, num_scale_levels, num_offset_levels,
         factor_bytes)

  const FactorLevel* levels() const { return reinterpret_cast<const FactorLevel*>(level_words); }

  // Where Isa::dot_int8 takes signed weights, codes that may exceed 127 are moved down by 128.
  uint8_t shift() const { return max_code > 127 ? 128 - Isa::kWeightOffset : 0; }
};

// A weight matrix in the packed layout. matrices.py fills it in.
struct PackedMatrix {
  void* panels;  // [2 halves, pairs, the format's bytes for a panel]
  DType dtype;   // It selects the format. uint8 and FP8 are the block formats.
  int64_t outputs;
  int64_t inputs;
  // [2 halves, pairs, groups, lanes] for int8. For Winograd's format it is two such arrays with one
  // group: the scales, and then the sums of pairs. Otherwise it is null.
  const float* scales;
  int64_t group_size;  // The number of inputs that share a scale.
  BlockLayout blocks;
  FIELDS(panels, dtype, outputs, inputs, scales, group_size, blocks)

  DType format() const { return dtype == DType::kFloat32 && scales ? DType::kWinograd : dtype; }
  int64_t half_outputs() const { return ceil_div(outputs, 2); }
  int64_t num_pairs() const { return ceil_div(half_outputs(), kPanelOutputs); }
  int64_t num_chunks() const { return ceil_div(inputs, kChunkInputs); }
  int64_t scales_per_panel() const { return ceil_div(inputs, group_size) * kPanelOutputs; }

  // Returns an output's index among the padded outputs.
  int64_t padded_index(int64_t output) const {
    return output / half_outputs() * num_pairs() * kPanelOutputs + output % half_outputs();
  }

  template <class Format>
  int64_t panel_bytes() const {
    return num_chunks() * Format::kChunkBytes;
  }

  // Returns the address of the chunk that has this padded output's weight for this input.
  template <class Format>
  char* chunk(int64_t padded_output, int64_t input) const {
    return static_cast<char*>(panels) + padded_output / kPanelOutputs * panel_bytes<Format>() +
           input / kChunkInputs * Format::kChunkBytes;
  }

  // Returns the address of the scale that this padded output has in its first group.
  const float* first_scale(int64_t padded_output) const {
    const int64_t panel = padded_output / kPanelOutputs;
    return scales + panel * scales_per_panel() + padded_output % kPanelOutputs;
  }
};

// Returns `pointer`, but hides from the compiler where it points. In an unrolled loop, GCC would
// otherwise keep each step's address in a register of its own, and spill them.
template <class T>
T* opaque(T* pointer) {
  asm volatile("" : "+r"(pointer));
  return pointer;
}

// Prefetches a range of the matrix's first half, and the same range of its second, in even steps.
struct Prefetcher {
  const char* address;
  int64_t half_bytes;  // The distance between the halves.
  int64_t stride;      // It is at most a cache line.
  int64_t steps_per_chunk;

  void step() {
    prefetch(address);
    prefetch(address + half_bytes);
    address += stride;
  }

  // Takes a step that covers several cache lines, in one half only. It is for a loop that has
  // no time to wait even for the L2 cache.
  template <int Lines>
  void long_step() {
    unroll<Lines>([&](int line) { prefetch_into_l1(address + line * kCacheLineBytes); });
    address += stride;
  }

  void advance_one_chunk() {
#pragma GCC unroll 1
    for (int64_t index = 0; index < steps_per_chunk; ++index) step();
  }
};

// The weights of some of a pair's outputs: both panels, one panel, or a part of one. A microkernel
// takes a strip whose sums fit in the registers, and sees its outputs as vectors, `v` from 0 on.
template <class Format>
struct Strip {
  const char* weights;  // The first output's lane in the current chunk.
  int64_t half_bytes;   // The distance to the pair's other panel.
  const float* scales;  // The first output's scale in the current group, or null.
  int64_t half_scales;  // The distance to the other panel's scales.
  int64_t num_chunks;
  int64_t chunks_per_group;

  // Starts at the first output of a panel.
  Strip(const PackedMatrix& matrix, int64_t padded_output)
      : weights(matrix.chunk<Format>(padded_output, 0)),
        half_bytes(matrix.num_pairs() * matrix.panel_bytes<Format>()),
        scales(matrix.scales ? matrix.first_scale(padded_output) : nullptr),
        half_scales(matrix.scales ? matrix.num_pairs() * matrix.scales_per_panel() : 0),
        num_chunks(matrix.num_chunks()),
        chunks_per_group(matrix.group_size / kChunkInputs) {}

  const char* weights_of(uint64_t v) const {
    const int64_t half = v * kLanes / kPanelOutputs;
    return weights + half * half_bytes + v * kLanes % kPanelOutputs * Format::kLaneBytes;
  }

  const float* scales_of(uint64_t v) const {
    const int64_t half = v * kLanes / kPanelOutputs;
    return scales + half * half_scales + v * kLanes % kPanelOutputs;
  }

  // Returns the strip that starts at this one's vector `v`.
  Strip from(int v) const {
    Strip rest = *this;
    rest.weights = weights_of(v);
    if (scales) rest.scales = scales_of(v);
    return rest;
  }
};

// What a Strip is for the block formats: some outputs of a pair's unpacked blocks.
template <class Block>
struct BlockStrip {
  const Block* blocks;
  int64_t first_lane;  // It is 0 if the strip is as wide as a panel or wider.
  int64_t num_chunks;

  // `first` points into a block, at the strip's first lane of an array with one T for each lane.
  // This returns the same place for the vector `v`, which may be in the next block.
  template <class T>
  static const T* of_vector(const T* first, uint64_t v) {
    const uint64_t half = v * kLanes / kPanelOutputs;
    return first + half * (sizeof(Block) / sizeof(T)) + v * kLanes % kPanelOutputs;
  }
};
