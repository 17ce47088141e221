// Weight matrices: packing, row look-up and multiplication.
#include "int8_product.h"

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

namespace {

template <class T>
struct FloatProduct {
  static constexpr int kTileRows = kRegisters == 32 ? 12 : 6;
  using Weight = T;
  struct Chunk { Operand<T> values[kChunk]; };

  static T encode(T value) { return value; }
  static T decode(T weight) { return weight; }

  static void pack(const float* x, int64_t count, Chunk& to) {
    convert(x, count, to.values, kChunk);
  }

  template <int Rows>
  [[gnu::flatten, gnu::noinline]] static void tile(const LinearArguments& a, const Chunk* x,
                                                   const Place& place) {
    const Chunk* end = x + ceil_div(a.matrix.inputs, kChunk) * Rows;
    for (Walk<T, Rows> walk(a, place); walk.next_strip();) {
      Tile<T, Rows, Walk<T, Rows>::kVectors> tile;
      for (const Chunk* chunk = x; chunk < end; chunk += Rows) {
#pragma GCC unroll 1  // else GCC runs out of registers
        for (int i = 0; i < kChunk; i += kDepth<T>, walk.step())
          tile.accumulate([&](int row) { return chunk[row].values + i; },
                          [&](int v) { return walk.weights(v); });
      }
      walk.put(tile.sums);
    }
  }
};

template <class T>
using ProductOf = std::conditional_t<std::is_same_v<T, int8_t>, Int8Product, FloatProduct<T>>;

}  // namespace

void pack(Pool& pool, const PackArguments& a) {
  const Matrix matrix = a.matrix;
  with_any_format(matrix.format, [&](auto zero) {
    using T = decltype(zero);
    using Weight = typename ProductOf<T>::Weight;
    pool.for_each(ceil_div(matrix.outputs, kPanel), [&](int64_t panel) {
      for (int64_t o = panel * kPanel; o < std::min(matrix.outputs, (panel + 1) * kPanel); ++o) {
        const T* from = static_cast<const T*>(a.source) + o * matrix.inputs;
        Weight* to = element<Weight>(matrix, o, 0);
        for (int64_t i = 0; i < matrix.inputs; ++i)
          to[interleave<Weight>(i, 0, kPanel)] = ProductOf<T>::encode(from[i]);
      }
    });
  });
}

// Reads the packed matrix, so that a tied embedding and output layer are stored once.
void embed(Pool& pool, const EmbedArguments& a) {
  const Matrix matrix = a.matrix;
  const int64_t size = matrix.inputs, stride = round_up(matrix.outputs, kPair);
  with_any_format(matrix.format, [&](auto zero) {
    using T = decltype(zero);
    using Weight = typename ProductOf<T>::Weight;
    for_each_row(pool, a.rows, [&](int64_t row) {
      float* out = a.out + row * size;
      const int64_t id = a.ids[row] - a.first_id;
      if (id < 0 || id >= matrix.outputs) return std::fill(out, out + size, 0.f);
      const Weight* from = element<Weight>(matrix, id, 0);
      for (int64_t i = 0; i < size; i += kLanes) {
        T lanes[kLanes];
        for (int j = 0; j < kLanes; ++j)
          lanes[j] = ProductOf<T>::decode(from[interleave<Weight>(i + j, 0, kPanel)]);
        const float scale = matrix.scales ? matrix.scales[i / matrix.span * stride + id] : 1;
        store(out + i, load(lanes) * scale * float(a.scale), size - i);
      }
    });
  });
}

void linear(Pool& pool, const LinearArguments& a) {
  with_any_format(a.matrix.format, [&](auto zero) { multiply<ProductOf<decltype(zero)>>(pool, a); });
}
