// Epilogues turn a tile's finished sums into results, while the sums are still in the L1 cache.
//
// An epilogue provides `prefetch_results`, which is called before the tile is multiplied, and
// `finish`, which is called after. kNeedsPairs says whether `finish` needs both panels at once.
#pragma once

#include "panels.h"

// The part of a result that one tile computes.
struct TilePlace {
  int64_t first_row;
  int64_t num_rows;
  int64_t pair;
  // The tile has the pair's panels from these halves of the matrix: one of them, or both.
  int64_t begin_half;
  int64_t end_half;
};

// A tile's sums for one row: those of the pair's first panel, and then those of its second.
using RowSums = float[kPairOutputs];

// Loads the bias of `count` outputs from `first_output` on. `bias` may be null.
inline Vec load_bias(const float* bias, int64_t first_output, int64_t count) {
  return bias ? load(bias + first_output, count) : Vec{};
}

// Each row of a tile writes one cache line for each panel. The lines are scattered, so the hardware
// prefetcher cannot predict them.
inline void prefetch_column(const TilePlace& place, const float* column, int64_t width) {
  for (int64_t row = place.first_row; row < place.first_row + place.num_rows; ++row)
    prefetch(column + row * width);
}

// Writes pointwise(sums + bias).
struct BiasEpilogue {
  static constexpr bool kNeedsPairs = false;

  Pointwise pointwise;
  const float* bias;  // [outputs], or null
  float* out;         // The first of the matrix's columns in the result.
  int64_t width;      // The length of a row of the result, which other matrices may share.

  void prefetch_results(const PackedMatrix& matrix, const TilePlace& place) const {
    for (int64_t half = place.begin_half; half < place.end_half; ++half) {
      const int64_t output = half * matrix.half_outputs() + place.pair * kPanelOutputs;
      prefetch_column(place, out + output, width);
    }
  }

  void finish(const PackedMatrix& matrix, const TilePlace& place, const RowSums* sums) const {
    dispatch_pointwise(pointwise, [&](auto function) { write(matrix, place, sums, function); });
  }

  // A store could change anything that is not a local copy, which would then be read again.
  template <class Function>
  [[gnu::flatten]] void write(const PackedMatrix& matrix, const TilePlace& place,
                              const RowSums* sums, Function function) const {
    const int64_t num_rows = place.num_rows;
    const int64_t row_stride = width;
    for (int64_t half = place.begin_half; half < place.end_half; ++half) {
      const int64_t half_end = std::min(matrix.outputs, (half + 1) * matrix.half_outputs());
      for (int64_t lane = 0; lane < kPanelOutputs; lane += kLanes) {
        const int64_t output = half * matrix.half_outputs() + place.pair * kPanelOutputs + lane;
        const int64_t count = half_end - output;
        const Vec biases = load_bias(bias, output, count);
        float* to = out + place.first_row * width + output;
        for (int64_t row = 0; row < num_rows; ++row) {
          const Vec sum = load(sums[row] + half * kPanelOutputs + lane);
          store(to + row * row_stride, function(sum + biases), count);
        }
      }
    }
  }
};

// Writes activation(gate) * up, where the matrix's first half is the gate and its second the up
// projection. It saves writing both of them to memory, and a job that reads them again.
struct GateEpilogue {
  static constexpr bool kNeedsPairs = true;

  Activation activation;
  const float* bias;  // [outputs], or null
  float* out;         // [rows, outputs / 2]

  void prefetch_results(const PackedMatrix& matrix, const TilePlace& place) const {
    prefetch_column(place, out + place.pair * kPanelOutputs, matrix.half_outputs());
  }

  void finish(const PackedMatrix& matrix, const TilePlace& place, const RowSums* sums) const {
    const int64_t width = matrix.half_outputs();
    for (int64_t lane = 0; lane < kPanelOutputs; lane += kLanes) {
      const int64_t output = place.pair * kPanelOutputs + lane;
      const int64_t count = width - output;
      const Vec gate_biases = load_bias(bias, output, count);
      const Vec up_biases = load_bias(bias, width + output, count);
      float* to = out + place.first_row * width + output;
      for (int64_t row = 0; row < place.num_rows; ++row) {
        const Vec gate = load(sums[row] + lane) + gate_biases;
        const Vec up = load(sums[row] + kPanelOutputs + lane) + up_biases;
        store(to + row * width, gated(activation, gate, up), count);
      }
    }
  }
};
