// Weight matrices: packing, row look-up and multiplication.
//
// A matrix [outputs, inputs] is packed once into panels of 32 outputs, each a contiguous operand
// for Tile, with both sizes padded to a multiple of 32. A step then reads it front to back.
#include "kernel.h"

struct Matrix {
  void* panels;
  Format format;
  int64_t outputs, inputs;
};

struct PackArguments {
  Matrix matrix;       // zeroed
  const void* source;  // [outputs, inputs], in the matrix's format
};

struct EmbedArguments {
  Matrix matrix;
  const int32_t* ids;  // [rows]
  int64_t rows, first_id;
  double scale;
  float* out;  // [rows, inputs]
};

struct LinearArguments {
  Matrix matrix;
  const float* x;     // [rows, inputs]
  const float* bias;  // [outputs], or null
  int64_t rows;
  float* out;  // [rows, outputs]
};

namespace {

constexpr int64_t kPanel = 32;
constexpr int64_t kChunk = 32;  // inputs that a packed row of activations keeps together
constexpr int kTileRows = kRegisters == 32 ? 12 : 6;
constexpr int64_t kBandBytes = 384 << 10;  // activations that stay in L2 while panels pass by
constexpr int64_t kLookAhead = 4096;       // bytes; covers the latency of memory

template <class T>
T* element(const Matrix& matrix, int64_t output, int64_t input) {
  int64_t panel = output / kPanel * kPanel * round_up(matrix.inputs, kChunk);
  return static_cast<T*>(matrix.panels) + panel + interleave<T>(input, output % kPanel, kPanel);
}

// One tile of activations, packed as [chunk][row][kChunk], times one panel. On the way it
// prefetches `ahead_bytes` from `ahead` on, at an even pace.
template <class T, int Rows>
[[gnu::flatten, gnu::noinline]] void multiply_tile(const LinearArguments& a, const Operand<T>* x,
                                                   int64_t first_row, int64_t first_output,
                                                   const char* ahead, int64_t ahead_bytes) {
  constexpr int kVectors = widest_tile(Rows, kPanel / kLanes), kStrip = kVectors * kLanes;
  const int64_t outputs = a.matrix.outputs, chunks = ceil_div(a.matrix.inputs, kChunk);
  const int64_t pace = ceil_div(ahead_bytes, 2 * chunks * (kChunk / kDepth<T>) * (kPanel / kStrip));

  for (int64_t strip = first_output; strip < first_output + kPanel; strip += kStrip) {
    Tile<T, Rows, kVectors> tile;
    const T* weights = element<T>(a.matrix, strip, 0);
    for (const Operand<T>* chunk = x; chunk < x + chunks * Rows * kChunk; chunk += Rows * kChunk) {
#pragma GCC unroll 2
      for (int i = 0; i < kChunk; i += kDepth<T>, weights += kPanel * kDepth<T>) {
        prefetch(ahead);
        prefetch(ahead + pace);
        ahead += 2 * pace;
        tile.accumulate([&](int row) { return chunk + row * kChunk + i; },
                        [&](int v) { return weights + v * kLanes * kDepth<T>; });
      }
    }
    tile.each([&](int row, int v, Vec sum) {
      int64_t output = strip + v * kLanes;
      if (a.bias) sum += load(a.bias + output, outputs - output);
      store(a.out + (first_row + row) * outputs + output, sum, outputs - output);
    });
  }
}

template <class T>
void multiply(Pool& pool, const LinearArguments& a) {
  const int64_t inputs = a.matrix.inputs, padded = round_up(inputs, kChunk);
  // Tiles are of even height: a last tile of one row would take half as long as a full one.
  const int64_t tiles = ceil_div(a.rows, kTileRows);
  auto first_row = [&](int64_t tile) { return tile * a.rows / tiles; };

  auto* packed = pool.scratch.hold<Operand<T>>(a.rows * padded);
  pool.for_each(tiles, [&](int64_t tile) {
    Operand<T>* to = packed + first_row(tile) * padded;
    const int64_t begin = first_row(tile), end = first_row(tile + 1);
    for (int64_t i = 0; i < padded; i += kChunk)
      for (int64_t row = begin; row < end; ++row, to += kChunk)
        convert(a.x + row * inputs + i, inputs - i, to, kChunk);
  });

  const int64_t panels = ceil_div(a.matrix.outputs, kPanel);
  const int64_t panel_bytes = kPanel * padded * sizeof(T);
  const int64_t bands = std::min(tiles, ceil_div(a.rows * padded * sizeof *packed, kBandBytes));
  pool.for_each(bands * panels, [&](int64_t task) {
    const int64_t band = task / panels, output = task % panels * kPanel;
    const int64_t begin = band * tiles / bands, end = (band + 1) * tiles / bands;
    // A lone tile prefetches just ahead of itself. Several share out the next panel, so that
    // memory stays busy while they work on this one from the cache.
    const int64_t share = panel_bytes / (end - begin);
    const char* ahead = reinterpret_cast<const char*>(element<T>(a.matrix, output, 0)) +
                        (end - begin == 1 ? kLookAhead : panel_bytes);
    for (int64_t tile = begin; tile < end; ++tile, ahead += share) {
      const int64_t row = first_row(tile);
      with_constant<kTileRows>(first_row(tile + 1) - row, [&](auto rows) {
        multiply_tile<T, decltype(rows)::value>(a, packed + row * padded, row, output, ahead, share);
      });
    }
  });
}

}  // namespace

void pack(Pool& pool, const PackArguments& a) {
  const Matrix matrix = a.matrix;
  with_format(matrix.format, [&](auto zero) {
    using T = decltype(zero);
    pool.for_each(ceil_div(matrix.outputs, kPanel), [&](int64_t panel) {
      for (int64_t o = panel * kPanel; o < std::min(matrix.outputs, (panel + 1) * kPanel); ++o) {
        const T* from = static_cast<const T*>(a.source) + o * matrix.inputs;
        T* to = element<T>(matrix, o, 0);
        for (int64_t i = 0; i < matrix.inputs; ++i) to[interleave<T>(i, 0, kPanel)] = from[i];
      }
    });
  });
}

// Reads the packed matrix, so that a tied embedding and output layer are stored once.
void embed(Pool& pool, const EmbedArguments& a) {
  const int64_t size = a.matrix.inputs;
  with_format(a.matrix.format, [&](auto zero) {
    using T = decltype(zero);
    for_each_row(pool, a.rows, [&](int64_t row) {
      float* out = a.out + row * size;
      const int64_t id = a.ids[row] - a.first_id;
      if (id < 0 || id >= a.matrix.outputs) return std::fill(out, out + size, 0.f);
      const T* from = element<T>(a.matrix, id, 0);
      for (int64_t i = 0; i < size; i += kLanes) {
        T lanes[kLanes];
        for (int j = 0; j < kLanes; ++j) lanes[j] = from[interleave<T>(i + j, 0, kPanel)];
        store(out + i, load(lanes) * float(a.scale), size - i);
      }
    });
  });
}

void linear(Pool& pool, const LinearArguments& a) {
  with_format(a.matrix.format, [&](auto zero) { multiply<decltype(zero)>(pool, a); });
}
