// The packed layout of weight matrices, and the outer loops of the matrix multiplication.
//
// A weight [outputs, inputs] is padded to multiples of 32 in both dimensions, and is packed once
// into panels. A panel is the contiguous weights of 16 outputs, as a right operand of tile.h.
//
// A task multiplies a band of activation rows by a pair of panels, one from each half of the
// matrix. It takes two distant panels because a core's prefetcher reads up to 50% more bytes a
// second from two long streams than from one. Within a task, each tile of rows makes one pass over
// the pair. The microkernels are FloatProduct in linear.cpp and Int8Product in int8_product.h.
#pragma once

#include "kernel.h"

// A weight matrix in the packed layout. It mirrors Matrix in interface.py.
struct PackedMatrix {
  void* panels;  // [padded outputs / kPanelOutputs, padded inputs, kPanelOutputs], interleaved
  DType dtype;
  int64_t outputs;
  int64_t inputs;
  const float* scales;  // [groups, padded outputs] for int8, and null otherwise
  int64_t group_size;   // The number of inputs that share a scale. kChunkInputs divides it.
};

// The arguments of `linear`, which computes out = x @ matrix.T + bias.
struct LinearArguments {
  PackedMatrix matrix;
  const float* x;     // [rows, inputs]
  const float* bias;  // [outputs], or null
  int64_t rows;
  float* out;  // [rows, outputs]
};

constexpr int64_t kPanelOutputs = 16;
constexpr int64_t kPairOutputs = 2 * kPanelOutputs;
// Activations are packed in chunks of this many inputs. It is ACTIVATION_GROUP_SIZE in int8.py.
constexpr int64_t kChunkInputs = 32;

template <class T>
T* weight_address(const PackedMatrix& matrix, int64_t output, int64_t input) {
  int64_t panel_start =
      output / kPanelOutputs * kPanelOutputs * round_up(matrix.inputs, kChunkInputs);
  return static_cast<T*>(matrix.panels) + panel_start +
         interleaved_offset<T>(input, output % kPanelOutputs, kPanelOutputs);
}

// Where a tile lies in the result, and which weights it prefetches while it computes.
struct TilePlace {
  int64_t first_row;
  int64_t first_output;  // This is the first output of the pair's first panel.
  // The tile prefetches this range of the matrix's first half, and the same range of its second.
  const char* prefetch_start;
  int64_t prefetch_bytes;
};

// Moves a tile of `Rows` rows through the weights of a pair of panels, and prefetches as it goes.
//
// If the registers cannot hold the sums of all the pair's outputs, the outputs are divided into
// strips, and the cursor passes over the inputs once for each strip.
template <class T, int Rows>
class PanelCursor {
 public:
  static constexpr int kVectors = max_tile_vectors(Rows, kPairOutputs / kLanes);
  static constexpr int kStripOutputs = kVectors * kLanes;

  PanelCursor(const LinearArguments& args, const TilePlace& place)
      : args_(args),
        place_(place),
        half_outputs_(round_up(args.matrix.outputs, kPairOutputs) / 2),
        half_elements_(half_outputs_ * round_up(args.matrix.inputs, kChunkInputs)),
        // The divisor is the number of calls to `advance`, over all the strips.
        prefetch_stride_(ceil_div(place.prefetch_bytes,
                                  round_up(args.matrix.inputs, kChunkInputs) / kTermsPerLane<T> *
                                      (kPairOutputs / kStripOutputs))),
        prefetch_address_(place.prefetch_start) {}

  // Moves to the first input of the next strip. Returns false if no strip is left.
  bool next_strip() {
    strip_start_ += kStripOutputs;
    if (strip_start_ == kPairOutputs) return false;
    weights_ = weight_address<T>(args_.matrix, output(0), 0);
    return true;
  }

  // Moves on by kTermsPerLane<T> inputs.
  void advance() {
    weights_ += kPanelOutputs * kTermsPerLane<T>;
    prefetch(prefetch_address_);
    prefetch(prefetch_address_ + half_elements_ * sizeof(T));
    prefetch_address_ += prefetch_stride_;
  }

  // Returns the first output of the strip's vector `v`.
  int64_t output(int v) const {
    const int in_pair = strip_start_ + v * kLanes;
    return place_.first_output + in_pair / kPanelOutputs * half_outputs_ + in_pair % kPanelOutputs;
  }

  // Returns the weights [kLanes, kTermsPerLane] of the strip's vector `v` at the current inputs.
  const T* weights(int v) const {
    return weights_ + v * kLanes / kPanelOutputs * half_elements_ +
           v * kLanes % kPanelOutputs * kTermsPerLane<T>;
  }

  // Adds the bias to the strip's sums, and writes them to the result.
  void store_results(const Vec (&sums)[Rows][kVectors]) const {
    const int64_t width = args_.matrix.outputs;
    unroll<kVectors>([&](int v) {
      const int64_t count = width - output(v);
      const Vec bias = args_.bias ? load(args_.bias + output(v), count) : Vec{};
      float* out = args_.out + place_.first_row * width + output(v);
      if (count >= kLanes) {
        unroll<Rows>([&](int row) { store(out + row * width, sums[row][v] + bias); });
      } else {
        unroll<Rows>([&](int row) { store(out + row * width, sums[row][v] + bias, count); });
      }
    });
  }

 private:
  const LinearArguments& args_;
  const TilePlace& place_;
  const int64_t half_outputs_;     // The distance between the pair's two panels, in outputs.
  const int64_t half_elements_;    // The same distance, in stored weights.
  const int64_t prefetch_stride_;  // It spreads the prefetches evenly over the tile's work.
  const char* prefetch_address_;
  const T* weights_ = nullptr;
  int strip_start_ = -kStripOutputs;
};

// Computes a linear layer with the microkernel `Product`, which must provide:
//   kTileRows            the most rows in a tile;
//   Weight               the type of a packed weight;
//   Chunk                the type of kChunkInputs packed activations of one row;
//   pack_chunk           a function that makes a Chunk from floats;
//   multiply_tile<Rows>  a function that multiplies Chunks [chunks, Rows] by a pair of panels.
template <class Product>
void matmul(ThreadPool& pool, const LinearArguments& args) {
  using Weight = typename Product::Weight;
  using Chunk = typename Product::Chunk;
  constexpr int kTileRows = Product::kTileRows;
  // A band's activations must stay in the L2 cache while the panels stream through it.
  constexpr int64_t kBandBytes = 384 << 10;
  // Prefetching this far ahead covers the latency of memory.
  constexpr int64_t kPrefetchDistanceBytes = 512;

  const int64_t inputs = args.matrix.inputs;
  const int64_t num_chunks = ceil_div(inputs, kChunkInputs);
  // The rows are divided evenly, because a last tile of one row would take half as long as a full
  // tile.
  const int64_t num_tiles = ceil_div(args.rows, kTileRows);
  auto first_row = [&](int64_t tile) { return tile * args.rows / num_tiles; };

  // The first job packs the activations as [tiles, chunks, rows of the tile].
  Chunk* packed = pool.scratch.reserve<Chunk>(args.rows * num_chunks);
  pool.parallel_for(num_tiles, [&](int64_t tile) {
    const int64_t begin = first_row(tile);
    const int64_t end = first_row(tile + 1);
    Chunk* to = packed + begin * num_chunks;
    for (int64_t i = 0; i < inputs; i += kChunkInputs)
      for (int64_t row = begin; row < end; ++row)
        Product::pack_chunk(args.x + row * inputs + i, inputs - i, *to++);
  });

  // The second job multiplies each band of tiles by each pair of panels.
  const int64_t num_pairs = ceil_div(args.matrix.outputs, kPairOutputs);
  const int64_t panel_bytes = kPanelOutputs * num_chunks * kChunkInputs * sizeof(Weight);
  const int64_t num_bands =
      std::min(num_tiles, ceil_div(args.rows * num_chunks * sizeof(Chunk), kBandBytes));
  const bool is_one_pass =
      num_tiles == 1 && max_tile_vectors(args.rows, kPairOutputs / kLanes) * kLanes == kPairOutputs;
  pool.parallel_for(num_bands * num_pairs, [&](int64_t task) {
    const int64_t band = task / num_pairs;
    const int64_t output = task % num_pairs * kPanelOutputs;
    const int64_t begin_tile = band * num_tiles / num_bands;
    const int64_t end_tile = (band + 1) * num_tiles / num_bands;
    // A single pass over the pair prefetches just ahead of itself. If there are several passes,
    // each prefetches a part of the next pair, so that memory stays busy while they read this pair
    // from the cache.
    const int64_t prefetch_bytes = panel_bytes / (end_tile - begin_tile);
    const char* prefetch_start =
        reinterpret_cast<const char*>(weight_address<Weight>(args.matrix, output, 0)) +
        (is_one_pass ? kPrefetchDistanceBytes : panel_bytes);
    for (int64_t tile = begin_tile; tile < end_tile; ++tile, prefetch_start += prefetch_bytes) {
      const int64_t row = first_row(tile);
      dispatch_constant<kTileRows>(first_row(tile + 1) - row, [&](auto rows) {
        constexpr int kRows = decltype(rows)::value;
        // Each row writes one cache line for each panel. The lines are scattered, so the hardware
        // prefetcher cannot predict them.
        unroll<2 * kRows>([&](int line) {
          __builtin_prefetch(args.out + (row + line / 2) * args.matrix.outputs + output +
                                 line % 2 * num_pairs * kPanelOutputs,
                             /*for writing*/ 1);
        });
        Product::template multiply_tile<kRows>(args, packed + row * num_chunks,
                                               {row, output, prefetch_start, prefetch_bytes});
      });
    }
  });
}
