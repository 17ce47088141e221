// The formats that are read in place. Each says how one chunk of a panel is stored, and decodes it
// for one of the microkernels. It knows nothing of tiles, threads or results. It provides:
//
// - Microkernel, the microkernel that multiplies by it;
// - Value, the type of a weight in a row-major matrix;
// - kChunkBytes, the size of a chunk: kChunkInputs weights for each of kPanelOutputs lanes;
// - kLaneBytes, the distance from one lane to the next within a chunk;
// - `put` and `get`, which write and read one weight of a chunk;
// - `decode`, which gives the microkernel one step's weights for a vector of lanes.
#pragma once

#include "float_microkernel.h"
#include "int8_microkernel.h"
#include "winograd_microkernel.h"

// float32, bf16 or float16 weights. A chunk is a right operand of tile.h, which widens it.
template <class T>
struct FloatFormat {
  using Microkernel = FloatMicrokernel<T>;
  using Value = T;
  static constexpr int64_t kChunkBytes = kChunkInputs * kPanelOutputs * sizeof(T);
  static constexpr int64_t kLaneBytes = kTermsPerLane<T> * sizeof(T);

  static void put(char* chunk, int64_t input, int64_t lane, T value) {
    reinterpret_cast<T*>(chunk)[interleaved_offset<T>(input, lane, kPanelOutputs)] = value;
  }

  static T get(const char* chunk, int64_t input, int64_t lane) {
    return reinterpret_cast<const T*>(chunk)[interleaved_offset<T>(input, lane, kPanelOutputs)];
  }

  static const T* decode(const char* first_lane, int64_t step) {
    return reinterpret_cast<const T*>(first_lane + step * kPanelOutputs * kLaneBytes);
  }
};

// float32 weights that are divided by a scale for each output.
struct WinogradFormat : FloatFormat<float> {
  using Microkernel = WinogradMicrokernel;
};

// int8 weights, stored with Isa::kWeightOffset added. A chunk is [steps, lanes, inputs of a step].
struct Int8Format {
  using Microkernel = Int8Microkernel;
  using Value = int8_t;
  static constexpr int64_t kChunkBytes = kChunkInputs * kPanelOutputs;
  static constexpr int64_t kLaneBytes = Microkernel::kInputsPerStep;

  static void put(char* chunk, int64_t input, int64_t lane, int8_t value) {
    chunk[offset(input, lane)] = char(value + Isa::kWeightOffset);
  }

  static int8_t get(const char* chunk, int64_t input, int64_t lane) {
    return int8_t(chunk[offset(input, lane)] - Isa::kWeightOffset);
  }

  static Ints decode(const char* first_lane, int64_t step) {
    return read<Ints>(first_lane + step * kPanelOutputs * kLaneBytes);
  }

 private:
  static int64_t offset(uint64_t input, int64_t lane) {
    return (input / kLaneBytes * kPanelOutputs + lane) * kLaneBytes + input % kLaneBytes;
  }
};
