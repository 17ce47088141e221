// How weight matrices are laid out, and how threads share a product.
//
// A matrix [outputs, inputs] is packed once into panels of 16 outputs, each contiguous, with both
// sizes padded to a multiple of 32. A task takes a pair of panels, one from each half of the matrix:
// a core's prefetcher draws up to half as much again from two long streams as from one.
#pragma once

#include "kernel.h"

struct Matrix {
  void* panels;
  Format format;
  int64_t outputs, inputs;
  const float* scales;  // for int8: [spans, padded outputs]
  int64_t span;         // the inputs that share a scale; a multiple of kChunk
};

struct LinearArguments {
  Matrix matrix;
  const float* x;     // [rows, inputs]
  const float* bias;  // [outputs], or null
  int64_t rows;
  float* out;  // [rows, outputs]
};

constexpr int64_t kPanel = 16, kPair = 2 * kPanel;
constexpr int64_t kChunk = 32;  // inputs that a packed row keeps together; INT8_GROUP in Python

template <class T>
T* element(const Matrix& matrix, int64_t output, int64_t input) {
  int64_t panel = output / kPanel * kPanel * round_up(matrix.inputs, kChunk);
  return static_cast<T*>(matrix.panels) + panel + interleave<T>(input, output % kPanel, kPanel);
}

// Where a tile lies, and the bytes of each half that it prefetches while it works.
struct Place {
  int64_t row, output;  // the output is in the first half
  const char* ahead;
  int64_t ahead_bytes;
};

// Walks along a pair's weights, in as many strips as a tile of `Rows` rows needs for its registers.
template <class T, int Rows>
class Walk {
 public:
  static constexpr int kVectors = widest_tile(Rows, kPair / kLanes), kStrip = kVectors * kLanes;

  Walk(const LinearArguments& a, const Place& place)
      : a_(a),
        place_(place),
        half_(round_up(a.matrix.outputs, kPair) / 2),
        apart_(half_ * round_up(a.matrix.inputs, kChunk)),
        pace_(ceil_div(place.ahead_bytes, round_up(a.matrix.inputs, kChunk) / kDepth<T> * (kPair / kStrip))),
        ahead_(place.ahead) {}

  bool next_strip() {
    if ((strip_ += kStrip) == kPair) return false;
    weights_ = element<T>(a_.matrix, output(0), 0);
    return true;
  }

  // Moves on by kDepth<T> inputs.
  void step() {
    weights_ += kPanel * kDepth<T>;
    prefetch(ahead_);
    prefetch(ahead_ + apart_ * sizeof(T));
    ahead_ += pace_;
  }

  int64_t output(int vector) const {
    const int lane = strip_ + vector * kLanes;
    return place_.output + lane / kPanel * half_ + lane % kPanel;
  }

  const T* weights(int vector) const {
    return weights_ + vector * kLanes / kPanel * apart_ + vector * kLanes % kPanel * kDepth<T>;
  }

  // Writes the strip's results.
  void put(const Vec (&sums)[Rows][kVectors]) const {
    const int64_t width = a_.matrix.outputs;
    unroll<kVectors>([&](int v) {
      const int64_t count = width - output(v);
      const Vec bias = a_.bias ? load(a_.bias + output(v), count) : Vec{};
      float* out = a_.out + place_.row * width + output(v);
      if (count >= kLanes) unroll<Rows>([&](int r) { store(out + r * width, sums[r][v] + bias); });
      else unroll<Rows>([&](int r) { store(out + r * width, sums[r][v] + bias, count); });
    });
  }

 private:
  const LinearArguments& a_;
  const Place& place_;
  const int64_t half_, apart_, pace_;
  const char* ahead_;
  const T* weights_ = nullptr;
  int strip_ = -kStrip;
};

// `Product` has kTileRows, the types Weight and Chunk, and two functions: `pack` makes a Chunk of
// activations, and `tile<Rows>` multiplies such chunks, laid out as [chunk][row], by one pair.
template <class Product>
void multiply(Pool& pool, const LinearArguments& a) {
  using Weight = typename Product::Weight;
  using Chunk = typename Product::Chunk;
  constexpr int kTileRows = Product::kTileRows;
  constexpr int64_t kBandBytes = 384 << 10;  // activations that stay in L2 while panels pass by
  constexpr int64_t kLookAhead = 512;        // bytes; covers the latency of memory

  const int64_t inputs = a.matrix.inputs, chunks = ceil_div(inputs, kChunk);
  // Tiles are of even height: a last tile of one row would take half as long as a full one.
  const int64_t tiles = ceil_div(a.rows, kTileRows);
  auto first_row = [&](int64_t tile) { return tile * a.rows / tiles; };

  Chunk* packed = pool.scratch.hold<Chunk>(a.rows * chunks);
  pool.for_each(tiles, [&](int64_t tile) {
    const int64_t begin = first_row(tile), end = first_row(tile + 1);
    Chunk* to = packed + begin * chunks;
    for (int64_t i = 0; i < inputs; i += kChunk)
      for (int64_t row = begin; row < end; ++row)
        Product::pack(a.x + row * inputs + i, inputs - i, *to++);
  });

  const int64_t pairs = ceil_div(a.matrix.outputs, kPair);
  const int64_t panel_bytes = kPanel * chunks * kChunk * sizeof(Weight);
  const int64_t bands = std::min(tiles, ceil_div(a.rows * chunks * sizeof(Chunk), kBandBytes));
  const bool is_one_pass = tiles == 1 && widest_tile(a.rows, kPair / kLanes) * kLanes == kPair;
  pool.for_each(bands * pairs, [&](int64_t task) {
    const int64_t band = task / pairs, output = task % pairs * kPanel;
    const int64_t begin = band * tiles / bands, end = (band + 1) * tiles / bands;
    // A lone pass over the pair prefetches just ahead of itself. Several share out the next pair,
    // so that memory stays busy while they work on this one from the cache.
    const int64_t share = panel_bytes / (end - begin);
    const char* ahead = reinterpret_cast<const char*>(element<Weight>(a.matrix, output, 0)) +
                        (is_one_pass ? kLookAhead : panel_bytes);
    for (int64_t tile = begin; tile < end; ++tile, ahead += share) {
      const int64_t row = first_row(tile);
      with_constant<kTileRows>(first_row(tile + 1) - row, [&](auto rows) {
        constexpr int kRows = decltype(rows)::value;
        unroll<2 * kRows>([&](int i) {  // lone cache lines, which no hardware would foresee
          __builtin_prefetch(a.out + (row + i / 2) * a.matrix.outputs + output + i % 2 * pairs * kPanel, 1);
        });
        Product::template tile<kRows>(a, packed + row * chunks, {row, output, ahead, share});
      });
    }
  });
}
