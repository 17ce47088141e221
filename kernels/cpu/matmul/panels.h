// The packed layout of a weight matrix, and a cursor that streams through it.
//
// A panel is the contiguous weights of 16 outputs, in chunks of 32 inputs. The format (formats.h)
// decides how the bytes of one chunk are arranged. A matrix's outputs are cut into two halves, and
// each half is padded to whole panels.
//
// The multiplication reads a pair of panels at a time, one from each half. A core's prefetcher reads
// up to 50% more bytes a second from two distant streams than from one. And in a gated MLP the halves
// are the gate and the up projection, so a pair has both operands of the activation.
#pragma once

#include "../kernel.h"

constexpr int64_t kPanelOutputs = 16;
constexpr int64_t kPairOutputs = 2 * kPanelOutputs;
constexpr int64_t kChunkInputs = 32;  // It is ACTIVATION_GROUP_SIZE in int8.py.

// A weight matrix in the packed layout. It mirrors Matrix in interface.py.
struct PackedMatrix {
  void* panels;  // [2 halves, pairs, chunks, the format's kChunkBytes]
  DType dtype;
  int64_t outputs;
  int64_t inputs;
  const float* scales;  // [groups, padded outputs] for int8, and null otherwise
  int64_t group_size;   // The number of inputs that share a scale. kChunkInputs divides it.
  FIELDS(panels, dtype, outputs, inputs, scales, group_size)

  int64_t half_outputs() const { return ceil_div(outputs, 2); }
  int64_t num_pairs() const { return ceil_div(half_outputs(), kPanelOutputs); }
  int64_t num_chunks() const { return ceil_div(inputs, kChunkInputs); }
  int64_t padded_outputs() const { return num_pairs() * kPairOutputs; }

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
};

// Prefetches a range of the matrix's first half, and the same range of its second, in even steps.
struct Prefetcher {
  const char* address;
  int64_t half_bytes;  // The distance between the halves.
  int64_t stride;

  void step() {
    prefetch(address);
    prefetch(address + half_bytes);
    address += stride;
  }
};

// The weights of the outputs whose sums fit in the registers at once. That is a whole pair of
// panels, one panel, or a part of one. A microkernel sees its outputs as vectors, `v` from 0 on.
struct Strip {
  const char* chunk;     // The current chunk of the panel that has the first output.
  int64_t first_lane;    // The first output's index within that panel.
  int64_t half_bytes;    // The distance to the pair's other panel.
  const float* scales;   // The first output's scale in the current group.
  int64_t half_outputs;  // The distance to the other panel's scales, which is half a group's.
  int64_t num_chunks;
  int64_t chunks_per_group;

  const char* chunk_of(int v) const { return chunk + v * kLanes / kPanelOutputs * half_bytes; }
  int64_t lane_of(int v) const { return first_lane + v * kLanes % kPanelOutputs; }

  Vec scales_of(int v) const {
    return load(scales + v * kLanes / kPanelOutputs * half_outputs + v * kLanes % kPanelOutputs);
  }
};
