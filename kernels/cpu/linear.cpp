// The kernels that use a packed weight matrix: `pack` builds one, `embed` looks up its rows, and
// `linear` multiplies by it. matmul/ has the layout and the parts of the multiplication.
#include "linear.h"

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

// The arguments of `linear`, which computes out = x @ weight.T + bias, and then the gate, if any.
struct LinearArguments {
  List<Segment> segments;
  const float* x;  // [rows, inputs]
  int64_t rows;
  int64_t inputs;
  Gate gate;
  float* out;         // [rows, out_width]
  int64_t out_width;  // With a gate, it is half the weight's outputs.
  FIELDS(segments, x, rows, inputs, gate, out, out_width)
};

// The arguments of `linear_and_activate`, which computes out = activation(x @ weight.T + bias).
struct ActivatedLinearArguments {
  LinearArguments linear;  // It has no gate.
  Pointwise activation;
  FIELDS(linear, activation)
};

namespace {

void pack(ThreadPool& pool, const PackArguments& args) {
  const PackedMatrix matrix = args.matrix;
  dispatch_reader(matrix.format(), [&](auto reader) {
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
  dispatch_reader(matrix.format(), [&](auto reader) {
    for_each_row(pool, args.rows, [&](int64_t row) {
      float* out = args.out + row * size;
      const int64_t table_row = args.token_ids[row] - args.first_id;
      if (table_row < 0 || table_row >= matrix.outputs) return std::fill(out, out + size, 0.f);
      reader.read_row(matrix, matrix.padded_index(table_row), out);
      for (int64_t i = 0; i < size; ++i) out[i] *= float(args.scale);
    });
  });
}

void multiply_all_rows(ThreadPool& pool, const LinearArguments& args, Pointwise pointwise) {
  if (args.rows == 0) return;
  const InputRows x{args.x, args.rows, args.inputs, nullptr};
  const RowRange range{args.segments.begin(), args.segments.size(), 0, args.rows};
  multiply(pool, {x, &range, 1, {args.gate}, args.out, args.out_width, pointwise});
}

void linear(ThreadPool& pool, const LinearArguments& args) {
  multiply_all_rows(pool, args, Pointwise::kNone);
}

void linear_and_activate(ThreadPool& pool, const ActivatedLinearArguments& args) {
  multiply_all_rows(pool, args.linear, args.activation);
}

// Calls `body(range, segment)` for every segment of every range.
template <class Body>
void for_each_segment(const Multiplication& args, Body body) {
  for (const RowRange* range = args.ranges; range < args.ranges + args.num_ranges; ++range)
    for (int64_t index = 0; index < range->num_segments; ++index)
      body(*range, range->segments[index]);
}

// Multiplies by the segments whose matrices have `dtype`. `make_epilogue` takes a segment.
template <class Reader, class MakeEpilogue>
void multiply_segments(ThreadPool& pool, const Multiplication& args, DType dtype,
                       MakeEpilogue make_epilogue) {
  using Epilogue = decltype(make_epilogue(Segment{}));
  using Activations = PackedActivations<typename Reader::Microkernel>;
  const Scratch::Scope scope(pool.scratch);
  int64_t max_products = 0;
  int64_t max_rows = 0;
  for_each_segment(args, [&](const RowRange& range, const Segment&) {
    ++max_products;
    max_rows += range.num_rows;
  });
  Activations activations(pool, args.x, max_rows);
  auto* products = pool.scratch.allocate<Product<Reader, Epilogue>>(max_products);
  int64_t num_products = 0;
  typename Activations::Rows rows{};
  for_each_segment(args, [&](const RowRange& range, const Segment& segment) {
    if (segment.matrix.format() != dtype) return;
    // The segments of a fused matrix have the same rows, which are packed only once.
    const bool is_packed = rows.tiles && rows.tiles->first_row == range.first_row &&
                           rows.tiles->columns.input_order == segment.input_order;
    const Columns columns{segment.matrix.inputs, segment.input_order};
    if (!is_packed) rows = activations.add_rows(range.first_row, range.num_rows, columns);
    products[num_products++] = {segment.matrix, rows, make_epilogue(segment)};
  });
  activations.pack();
  matmul(pool, products, num_products);
}

// The gate is an epilogue only if one matrix has both of its operands. This applies it afterwards.
void multiply_and_then_gate(ThreadPool& pool, const Multiplication& args) {
  const Scratch::Scope scope(pool.scratch);
  const RowRange& last = args.ranges[args.num_ranges - 1];
  const int64_t num_rows = last.first_row + last.num_rows;
  const int64_t size = args.out_width;
  float* gate_up = pool.scratch.allocate<float>(num_rows * 2 * size);
  multiply(pool, {args.x, args.ranges, args.num_ranges, {Gate::kNone}, gate_up, 2 * size});
  gate_rows(pool, args.activation, gate_up, num_rows, size, args.out);
}

}  // namespace

void multiply(ThreadPool& pool, const Multiplication& args) {
  auto is_fused = [](const RowRange& range) { return range.num_segments > 1; };
  const bool has_gate = args.activation.gate != Gate::kNone;
  if (has_gate && std::any_of(args.ranges, args.ranges + args.num_ranges, is_fused))
    return multiply_and_then_gate(pool, args);

  auto add_bias = [&](const Segment& segment) {
    float* out = args.out + segment.first_output;
    return BiasEpilogue{args.pointwise, segment.bias, out, args.out_width};
  };
  auto apply_gate = [&](const Segment& segment) {
    return GateEpilogue{args.activation, segment.bias, args.out};
  };
  // Each dtype has a job of its own, which its first segment starts.
  uint32_t finished_dtypes = 0;
  for_each_segment(args, [&](const RowRange&, const Segment& segment) {
    const DType dtype = segment.matrix.format();
    const uint32_t bit = 1 << int(dtype);
    if (finished_dtypes & bit) return;
    finished_dtypes |= bit;
    dispatch_reader(dtype, [&](auto reader) {
      using Reader = decltype(reader);
      if (!has_gate) return multiply_segments<Reader>(pool, args, dtype, add_bias);
      multiply_segments<Reader>(pool, args, dtype, apply_gate);
    });
  });
}

EXPORT_KERNEL(pack)
EXPORT_KERNEL(embed)
EXPORT_KERNEL(linear)
EXPORT_KERNEL(linear_and_activate)
