// The kernels that use a packed weight matrix: `pack` builds one, `embed` looks up its rows, and
// `linear` multiplies by it. panels.h describes the layout and the multiplication's outer loops.
// This file adds the microkernel for float weights, and picks the microkernel by the dtype.
#include "int8_product.h"

// The arguments of `pack`, which copies a row-major weight into the packed layout.
struct PackArguments {
  PackedMatrix matrix;  // Its panels must be zeroed, because `pack` does not write the padding.
  const void* source;   // [outputs, inputs], in the matrix's dtype
};

// The arguments of `embed`. The matrix is one rank's shard of the embedding table.
struct EmbedArguments {
  PackedMatrix matrix;
  const int32_t* token_ids;  // [rows]
  int64_t rows;
  int64_t first_id;  // The token id of the shard's first row.
  double scale;
  float* out;  // [rows, inputs]
};

namespace {

// The `Product` of `matmul` (panels.h) for float32, bf16 and float16 weights.
template <class T>
struct FloatProduct {
  static constexpr int kTileRows = kRegisters == 32 ? 12 : 6;
  using Weight = T;

  // Consecutive activations of one row, in the type that Tile broadcasts.
  struct Chunk {
    LeftOperand<T> values[kChunkInputs];
  };

  static T encode(T value) { return value; }
  static T decode(T weight) { return weight; }

  // Converts the first kChunkInputs of `x` [count], and pads a shorter rest with zeros.
  static void pack_chunk(const float* x, int64_t count, Chunk& to) {
    convert(x, count, to.values, kChunkInputs);
  }

  // Multiplies `x` [chunks, Rows] by the pair of panels at `place`, and stores the results.
  template <int Rows>
  [[gnu::flatten, gnu::noinline]] static void multiply_tile(const LinearArguments& args,
                                                            const Chunk* x,
                                                            const TilePlace& place) {
    const Chunk* end = x + ceil_div(args.matrix.inputs, kChunkInputs) * Rows;
    for (PanelCursor<T, Rows> cursor(args, place); cursor.next_strip();) {
      Tile<T, Rows, PanelCursor<T, Rows>::kVectors> tile;
      for (const Chunk* chunk = x; chunk < end; chunk += Rows) {
#pragma GCC unroll 1  // If GCC unrolls this loop, it runs out of registers.
        for (int i = 0; i < kChunkInputs; i += kTermsPerLane<T>, cursor.advance())
          tile.accumulate([&](int row) { return chunk[row].values + i; },
                          [&](int v) { return cursor.weights(v); });
      }
      cursor.store_results(tile.sums);
    }
  }
};

// The microkernel for weights of type T.
template <class T>
using ProductFor = std::conditional_t<std::is_same_v<T, int8_t>, Int8Product, FloatProduct<T>>;

}  // namespace

void pack(ThreadPool& pool, const PackArguments& args) {
  const PackedMatrix matrix = args.matrix;
  dispatch_dtype(matrix.dtype, [&](auto zero) {
    using T = decltype(zero);
    using Weight = typename ProductFor<T>::Weight;
    pool.parallel_for(ceil_div(matrix.outputs, kPanelOutputs), [&](int64_t panel) {
      for (int64_t output = panel * kPanelOutputs;
           output < std::min(matrix.outputs, (panel + 1) * kPanelOutputs); ++output) {
        const T* from = static_cast<const T*>(args.source) + output * matrix.inputs;
        Weight* to = weight_address<Weight>(matrix, output, 0);
        for (int64_t i = 0; i < matrix.inputs; ++i)
          to[interleaved_offset<Weight>(i, 0, kPanelOutputs)] = ProductFor<T>::encode(from[i]);
      }
    });
  });
}

// The look-up reads the packed layout, so that a tied embedding and LM head are stored only once.
void embed(ThreadPool& pool, const EmbedArguments& args) {
  const PackedMatrix matrix = args.matrix;
  const int64_t size = matrix.inputs;
  const int64_t scales_stride = round_up(matrix.outputs, kPairOutputs);
  dispatch_dtype(matrix.dtype, [&](auto zero) {
    using T = decltype(zero);
    using Weight = typename ProductFor<T>::Weight;
    for_each_row(pool, args.rows, [&](int64_t row) {
      float* out = args.out + row * size;
      const int64_t table_row = args.token_ids[row] - args.first_id;
      if (table_row < 0 || table_row >= matrix.outputs) return std::fill(out, out + size, 0.f);
      const Weight* from = weight_address<Weight>(matrix, table_row, 0);
      for (int64_t i = 0; i < size; i += kLanes) {
        T gathered[kLanes];
        for (int lane = 0; lane < kLanes; ++lane)
          gathered[lane] =
              ProductFor<T>::decode(from[interleaved_offset<Weight>(i + lane, 0, kPanelOutputs)]);
        const float weight_scale =
            matrix.scales ? matrix.scales[i / matrix.group_size * scales_stride + table_row] : 1;
        store(out + i, load(gathered) * weight_scale * float(args.scale), size - i);
      }
    });
  });
}

void linear(ThreadPool& pool, const LinearArguments& args) {
  dispatch_dtype(args.matrix.dtype,
                 [&](auto zero) { matmul<ProductFor<decltype(zero)>>(pool, args); });
}
