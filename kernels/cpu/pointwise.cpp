// The small kernels that work on each row alone: the fused residual add and RMSNorm, gated
// activations, the choice of rows or columns, the soft cap of logits, and the token bitmask of
// structured output. Rows are divided among the threads, and each is processed a vector at a time.
#include "kernel.h"

// The arguments of `add_rms_norm`, which adds the scaled update to the residual, and normalizes it.
struct NormArguments {
  const float* update;  // [rows, size], or null
  double update_scale;
  double sum_scale;
  float* residual;      // [rows, size]
  const float* weight;  // [size]
  double epsilon;
  int64_t rows;
  int64_t size;
  float* out;  // [rows, size]
  FIELDS(update, update_scale, sum_scale, residual, weight, epsilon, rows, size, out)
};

// The arguments of `act_and_mul`, which computes out = activation(gate) * up.
struct ActAndMulArguments {
  const float* gate_up;  // [rows, 2 * size]
  Gate activation;
  int64_t rows;
  int64_t size;
  float* out;  // [rows, size]
  FIELDS(gate_up, activation, rows, size, out)
};

// The arguments of `apply_gate`, which computes out = activation(gate) * x.
struct ApplyGateArguments {
  const float* x;     // [rows, size]
  const float* gate;  // [rows, size]
  Gate activation;
  int64_t rows;
  int64_t size;
  float* out;  // [rows, size]
  FIELDS(x, gate, activation, rows, size, out)
};

// The arguments of `take_rows`, which computes out = x[rows].
struct TakeRowsArguments {
  const float* x;  // [all rows, size]
  int64_t size;
  const int32_t* rows;  // [num_rows]
  int64_t num_rows;
  float* out;  // [num_rows, size]
  FIELDS(x, size, rows, num_rows, out)
};

// The arguments of `take_columns`, which computes out = x[:, columns].
struct TakeColumnsArguments {
  const float* x;  // [rows, width]
  int64_t rows;
  int64_t width;
  const int32_t* columns;  // [num_columns]
  int64_t num_columns;
  float* out;  // [rows, num_columns]
  FIELDS(x, rows, width, columns, num_columns, out)
};

// The arguments of `soft_cap`, which computes logits = cap * tanh(logits / cap).
struct SoftCapArguments {
  float* logits;  // [count]
  int64_t count;
  double cap;
  FIELDS(logits, count, cap)
};

// The arguments of `apply_token_bitmask`, which sets a logit to -infinity where its bit is 0.
struct BitmaskArguments {
  float* logits;  // [all rows, width]
  int64_t width;
  const int64_t* rows;  // [num_rows]: the rows of `logits` that have a bitmask.
  int64_t num_rows;
  const uint8_t* bitmask;  // [num_rows, ceil(width / 8)], with the lowest bit first
  FIELDS(logits, width, rows, num_rows, bitmask)
};

namespace {

void add_rms_norm(ThreadPool& pool, const NormArguments& args) {
  for_each_row(pool, args.rows, [&](int64_t row) {
    const int64_t start = row * args.size;
    const int64_t end = start + args.size;
    const float update_scale = args.update_scale;
    const float sum_scale = args.sum_scale;
    if (args.update)
      for (int64_t i = start; i < end; ++i)
        args.residual[i] = (args.residual[i] + args.update[i] * update_scale) * sum_scale;
    rms_norm(args.residual + start, args.weight, args.size, args.epsilon, args.out + start);
  });
}

void act_and_mul(ThreadPool& pool, const ActAndMulArguments& args) {
  gate_rows(pool, {args.activation}, args.gate_up, args.rows, args.size, args.out);
}

void apply_gate(ThreadPool& pool, const ApplyGateArguments& args) {
  for_each_row(pool, args.rows, [&](int64_t row) {
    const int64_t start = row * args.size;
    gate_row({args.activation}, args.gate + start, args.x + start, args.size, args.out + start);
  });
}

void take_rows(ThreadPool& pool, const TakeRowsArguments& args) {
  for_each_row(pool, args.num_rows, [&](int64_t index) {
    std::copy_n(args.x + args.rows[index] * args.size, args.size, args.out + index * args.size);
  });
}

// Columns mostly come in runs, such as heads, so a vector of neighbours is copied as one.
void take_columns(ThreadPool& pool, const TakeColumnsArguments& args) {
  for_each_row(pool, args.rows, [&, count = args.num_columns](int64_t row) {
    const float* x = args.x + row * args.width;
    const int32_t* columns = args.columns;
    float* out = args.out + row * count;
    for (int64_t i = 0; i < count; i += kLanes) {
      const int64_t end = std::min(i + kLanes, count);
      if (end == i + kLanes && !Isa::any(read<Ints>(columns + i) != lane_indices() + columns[i])) {
        store(out + i, load(x + columns[i]));
      } else {
        for (int64_t j = i; j < end; ++j) out[j] = x[columns[j]];
      }
    }
  });
}

// A task is a part of a row, because a step often has one row of a whole vocabulary.
void soft_cap(ThreadPool& pool, const SoftCapArguments& args) {
  constexpr int64_t kLogitsPerTask = 4096;
  pool.parallel_for(ceil_div(args.count, kLogitsPerTask), [&](int64_t task) {
    float* logits = args.logits + task * kLogitsPerTask;
    const int64_t count = std::min(kLogitsPerTask, args.count - task * kLogitsPerTask);
    const float cap = args.cap;
    for (int64_t i = 0; i < count; i += kLanes)
      store(logits + i, soft_capped(load(logits + i, count - i), cap), count - i);
  });
}

void apply_token_bitmask(ThreadPool& pool, const BitmaskArguments& args) {
  for_each_row(pool, args.num_rows, [&, width = args.width](int64_t index) {
    float* logits = args.logits + args.rows[index] * width;
    const uint8_t* bitmask = args.bitmask + index * ceil_div(width, 8);
    const Ints lanes = lane_indices();
    for (int64_t i = 0; i < width; i += kLanes) {
      // A vector's bits are half a byte, one byte or two bytes, depending on kLanes.
      int32_t bits = bitmask[i / 8] >> (i % 8);
      if (kLanes > 8 && i + 8 < width) bits |= bitmask[i / 8 + 1] << 8;
      const Ints broadcast_bits = bits - Ints{};
      const Ints is_allowed = ((broadcast_bits >> lanes) & 1) != 0;
      store(logits + i, is_allowed ? load(logits + i, width - i) : splat(-kInfinity), width - i);
    }
  });
}

}  // namespace

EXPORT_KERNEL(add_rms_norm)
EXPORT_KERNEL(act_and_mul)
EXPORT_KERNEL(apply_gate)
EXPORT_KERNEL(take_rows)
EXPORT_KERNEL(take_columns)
EXPORT_KERNEL(soft_cap)
EXPORT_KERNEL(apply_token_bitmask)
