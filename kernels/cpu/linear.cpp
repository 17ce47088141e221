// The kernels that use a packed weight matrix: `pack` builds one, `embed` looks up its rows, and
// `linear` multiplies by one or by several. matmul/ has the layout and the multiplication.
#include "matmul/matmul.h"

// The arguments of `pack`, which copies a row-major weight into the packed layout.
struct PackArguments {
  PackedMatrix matrix;  // Its panels must be zeroed, because `pack` does not write the padding.
  const void* source;   // [outputs, inputs], in the matrix's dtype
  FIELDS(matrix, source)
};

// The arguments of `embed`. The matrix is one rank's shard of the embedding table.
struct EmbedArguments {
  PackedMatrix matrix;
  const int32_t* token_ids;  // [rows]
  int64_t rows;
  int64_t first_id;  // The token id of the shard's first row.
  double scale;
  float* out;  // [rows, inputs]
  FIELDS(matrix, token_ids, rows, first_id, scale, out)
};

// Consecutive rows of the result of `linear`, and the matrix that computes them.
struct RowRange {
  PackedMatrix matrix;
  const float* bias;  // [outputs], or null
  int64_t first_row;
  int64_t num_rows;
  FIELDS(matrix, bias, first_row, num_rows)
};

// The arguments of `linear`, which computes out = x @ matrix.T + bias, and then the gate, if any.
struct LinearArguments {
  List<RowRange> ranges;  // They do not overlap. Their matrices have one shape, and any dtypes.
  const float* x;         // [num_x_rows, inputs]
  int64_t num_x_rows;
  const int64_t* x_rows;  // [num_rows]: the row of `x` for each row of `out`. Null means the same.
  int64_t num_rows;
  Gate gate;
  float* out;  // [num_rows, outputs], or [num_rows, outputs / 2] with a gate
  FIELDS(ranges, x, num_x_rows, x_rows, num_rows, gate, out)
};

namespace {

void pack(ThreadPool& pool, const PackArguments& args) {
  const PackedMatrix matrix = args.matrix;
  dispatch_format(matrix.dtype, [&](auto format) {
    using Format = decltype(format);
    const auto* source = static_cast<const typename Format::Value*>(args.source);
    pool.parallel_for(ceil_div(matrix.outputs, kPanelOutputs), [&](int64_t task) {
      const int64_t end = std::min(matrix.outputs, (task + 1) * kPanelOutputs);
      for (int64_t output = task * kPanelOutputs; output < end; ++output) {
        const int64_t padded = matrix.padded_index(output);
        for (int64_t first = 0; first < matrix.inputs; first += kChunkInputs) {
          char* chunk = matrix.chunk<Format>(padded, first);
          const auto* from = source + output * matrix.inputs + first;
          const int64_t count = std::min(kChunkInputs, matrix.inputs - first);
          for (int64_t i = 0; i < count; ++i)
            Format::put(chunk, i, padded % kPanelOutputs, from[i]);
        }
      }
    });
  });
}

// The look-up reads the packed layout, so that a tied embedding and LM head are stored only once.
void embed(ThreadPool& pool, const EmbedArguments& args) {
  const PackedMatrix matrix = args.matrix;
  const int64_t size = matrix.inputs;
  dispatch_format(matrix.dtype, [&](auto format) {
    using Format = decltype(format);
    for_each_row(pool, args.rows, [&](int64_t row) {
      float* out = args.out + row * size;
      const int64_t table_row = args.token_ids[row] - args.first_id;
      if (table_row < 0 || table_row >= matrix.outputs) return std::fill(out, out + size, 0.f);
      const int64_t padded = matrix.padded_index(table_row);
      for (int64_t i = 0; i < size; i += kLanes) {
        const char* chunk = matrix.chunk<Format>(padded, i);
        typename Format::Value gathered[kLanes];
        for (int lane = 0; lane < kLanes; ++lane)
          gathered[lane] = Format::get(chunk, i % kChunkInputs + lane, padded % kPanelOutputs);
        float weight_scale = 1;
        if (matrix.scales)
          weight_scale = matrix.scales[i / matrix.group_size * matrix.padded_outputs() + padded];
        store(out + i, load(gathered) * weight_scale * float(args.scale), size - i);
      }
    });
  });
}

// Computes the ranges whose matrices have `dtype`. `make_epilogue` takes a range's bias.
template <class Format, class MakeEpilogue>
void multiply_ranges(ThreadPool& pool, const LinearArguments& args, DType dtype,
                     MakeEpilogue make_epilogue) {
  using Epilogue = decltype(make_epilogue(nullptr));
  const int64_t inputs = args.ranges.begin()->matrix.inputs;
  PackedActivations<typename Format::Microkernel> activations(pool, args.num_rows, inputs);
  auto* products = pool.scratch.allocate<Product<Format, Epilogue>>(args.ranges.size());
  int64_t num_products = 0;
  for (const RowRange& range : args.ranges) {
    if (range.matrix.dtype != dtype) continue;
    const auto rows = activations.add_rows(range.first_row, range.num_rows);
    products[num_products++] = {range.matrix, rows, make_epilogue(range.bias)};
  }
  if (args.x_rows) {
    activations.pack_gathered(args.x, args.num_x_rows, args.x_rows);
  } else {
    activations.pack(args.x);
  }
  matmul(pool, products, num_products);
}

void linear(ThreadPool& pool, const LinearArguments& args) {
  auto add_bias = [&](const float* bias) { return BiasEpilogue{bias, args.out}; };
  auto apply_gate = [&](const float* bias) { return GateEpilogue{args.gate, bias, args.out}; };
  // Each dtype has a job of its own, which its first range starts.
  for (const RowRange& range : args.ranges) {
    const DType dtype = range.matrix.dtype;
    auto has_dtype = [&](const RowRange& other) { return other.matrix.dtype == dtype; };
    if (std::any_of(args.ranges.begin(), &range, has_dtype)) continue;
    dispatch_format(dtype, [&](auto format) {
      using Format = decltype(format);
      if (args.gate == Gate::kNone) return multiply_ranges<Format>(pool, args, dtype, add_bias);
      multiply_ranges<Format>(pool, args, dtype, apply_gate);
    });
  }
}

}  // namespace

EXPORT_KERNEL(pack)
EXPORT_KERNEL(embed)
EXPORT_KERNEL(linear)
