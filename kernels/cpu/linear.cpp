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

// Consecutive rows of the result of `linear`, and a matrix that computes some of their columns.
struct RowRange {
  PackedMatrix matrix;
  const float* bias;  // [outputs], or null
  int64_t first_row;
  int64_t num_rows;
  int64_t first_column;  // It is not 0 for the later segments of a fused matrix.
  FIELDS(matrix, bias, first_row, num_rows, first_column)
};

// The arguments of `linear`, which computes out = x @ matrix.T + bias, and then the gate, if any.
struct LinearArguments {
  List<RowRange> ranges;  // In order. Their matrices have the same inputs, and any dtypes.
  const float* x;         // [num_x_rows, inputs]
  int64_t num_x_rows;
  const int64_t* x_rows;  // [num_rows]: the row of `x` for each row of `out`. Null means the same.
  int64_t num_rows;
  Gate gate;
  float* out;         // [num_rows, out_width]
  int64_t out_width;  // With a gate, it is half the outputs of each matrix.
  FIELDS(ranges, x, num_x_rows, x_rows, num_rows, gate, out, out_width)
};

// The arguments of `gather_inputs`, which reorders rows of `x` for a matrix with an input order.
struct GatherArguments {
  const float* x;  // [any, inputs]
  int64_t inputs;
  const int64_t* x_rows;  // As in LinearArguments.
  int64_t first_row;
  int64_t num_rows;
  const int32_t* input_order;  // [columns]. A negative entry gives zero.
  int64_t columns;
  float* out;  // [first_row + num_rows or more, columns]. Only the given rows are written.
  FIELDS(x, inputs, x_rows, first_row, num_rows, input_order, columns, out)
};

namespace {

void pack(ThreadPool& pool, const PackArguments& args) {
  const PackedMatrix matrix = args.matrix;
  dispatch_reader(matrix.dtype, [&](auto reader) {
    const auto* source = static_cast<const typename decltype(reader)::Value*>(args.source);
    pool.parallel_for(ceil_div(matrix.outputs, kPanelOutputs), [&](int64_t task) {
      const int64_t end = std::min(matrix.outputs, (task + 1) * kPanelOutputs);
      for (int64_t output = task * kPanelOutputs; output < end; ++output)
        reader.pack_row(matrix, matrix.padded_index(output), source + output * matrix.inputs);
    });
  });
}

// The look-up reads the packed layout, so that a tied embedding and LM head are stored only once.
void embed(ThreadPool& pool, const EmbedArguments& args) {
  const PackedMatrix matrix = args.matrix;
  const int64_t size = matrix.inputs;
  dispatch_reader(matrix.dtype, [&](auto reader) {
    for_each_row(pool, args.rows, [&](int64_t row) {
      float* out = args.out + row * size;
      const int64_t table_row = args.token_ids[row] - args.first_id;
      if (table_row < 0 || table_row >= matrix.outputs) return std::fill(out, out + size, 0.f);
      reader.read_row(matrix, matrix.padded_index(table_row), out);
      for (int64_t i = 0; i < size; ++i) out[i] *= float(args.scale);
    });
  });
}

void gather_inputs(ThreadPool& pool, const GatherArguments& args) {
  for_each_row(pool, args.num_rows, [&](int64_t index) {
    const int64_t row = args.first_row + index;
    const float* from = args.x + (args.x_rows ? args.x_rows[row] : row) * args.inputs;
    float* to = args.out + row * args.columns;
    for (int64_t column = 0; column < args.columns; ++column)
      to[column] = args.input_order[column] < 0 ? 0 : from[args.input_order[column]];
  });
}

// Computes the ranges whose matrices have `dtype`. `make_epilogue` takes a range.
template <class Reader, class MakeEpilogue>
void multiply_ranges(ThreadPool& pool, const LinearArguments& args, DType dtype,
                     MakeEpilogue make_epilogue) {
  using Epilogue = decltype(make_epilogue(*args.ranges.begin()));
  using Activations = PackedActivations<typename Reader::Microkernel>;
  Activations activations(pool, args.num_rows, args.ranges.begin()->matrix.inputs);
  auto* products = pool.scratch.allocate<Product<Reader, Epilogue>>(args.ranges.size());
  int64_t num_products = 0;
  typename Activations::Rows rows{};
  for (const RowRange& range : args.ranges) {
    if (range.matrix.dtype != dtype) continue;
    // The segments of a fused matrix have the same rows, which are packed only once.
    const bool has_new_rows = num_products == 0 || rows.tiles->first_row != range.first_row;
    if (has_new_rows) rows = activations.add_rows(range.first_row, range.num_rows);
    products[num_products++] = {range.matrix, rows, make_epilogue(range)};
  }
  if (args.x_rows) {
    activations.pack_gathered(args.x, args.num_x_rows, args.x_rows);
  } else {
    activations.pack(args.x);
  }
  matmul(pool, products, num_products);
}

void linear(ThreadPool& pool, const LinearArguments& args) {
  auto add_bias = [&](const RowRange& range) {
    return BiasEpilogue{range.bias, args.out + range.first_column, args.out_width};
  };
  auto apply_gate = [&](const RowRange& range) {
    return GateEpilogue{args.gate, range.bias, args.out};
  };
  // Each dtype has a job of its own, which its first range starts.
  for (const RowRange& range : args.ranges) {
    const DType dtype = range.matrix.dtype;
    auto has_dtype = [&](const RowRange& other) { return other.matrix.dtype == dtype; };
    if (std::any_of(args.ranges.begin(), &range, has_dtype)) continue;
    dispatch_reader(dtype, [&](auto reader) {
      using Reader = decltype(reader);
      if (args.gate == Gate::kNone) return multiply_ranges<Reader>(pool, args, dtype, add_bias);
      multiply_ranges<Reader>(pool, args, dtype, apply_gate);
    });
  }
}

}  // namespace

EXPORT_KERNEL(pack)
EXPORT_KERNEL(embed)
EXPORT_KERNEL(gather_inputs)
EXPORT_KERNEL(linear)
