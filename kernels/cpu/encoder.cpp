// The small kernels of encoders and of pooling: sums of embeddings, LayerNorm, the reduction of a
// sequence to one row, and L2 normalization. One thread computes a whole row of a result, in a
// fixed order, so the row has the same bits in any batch.
#include "kernel.h"

// The arguments of `add_embeddings`, which computes x += table[ids].
struct AddEmbeddingsArguments {
  float* x;  // [rows, size]
  int64_t rows;
  int64_t size;
  const float* table;  // [num_ids, size]
  int64_t num_ids;
  const int32_t* ids;  // [rows]
  FIELDS(x, rows, size, table, num_ids, ids)
};

// The arguments of `add_layer_norm`, which computes residual = LayerNorm(residual + update).
struct LayerNormArguments {
  const float* update;  // [rows, size], or null
  float* residual;      // [rows, size]
  const float* weight;  // [size]
  const float* bias;    // [size]
  double epsilon;
  int64_t rows;
  int64_t size;
  FIELDS(update, residual, weight, bias, epsilon, rows, size)
};

// The values match _POOLING_CODES in backend.py.
enum class PoolingMode : int64_t { kMean, kMax, kFirst, kLast };

// The arguments of `pool_tokens`, which reduces each hidden[start:end] to one row.
struct PoolingArguments {
  const float* hidden;  // [tokens, size]
  int64_t size;
  const int32_t* starts;  // [num_sequences]
  const int32_t* ends;    // [num_sequences]
  int64_t num_sequences;
  PoolingMode mode;
  float* out;  // [num_sequences, size]
  FIELDS(hidden, size, starts, ends, num_sequences, mode, out)
};

// The arguments of `l2_normalize`, which computes out = x / max(length of x, min_norm).
struct L2NormArguments {
  const float* x;  // [rows, size]
  int64_t rows;
  int64_t size;
  double min_norm;
  float* out;  // [rows, size]
  FIELDS(x, rows, size, min_norm, out)
};

namespace {

// Computes x = combine(x, other). Both are [size].
template <class Combine>
void combine_rows(float* x, const float* other, int64_t size, Combine combine) {
  for (int64_t i = 0; i < size; i += kLanes)
    store(x + i, combine(load(x + i, size - i), load(other + i, size - i)), size - i);
}

void add_embeddings(ThreadPool& pool, const AddEmbeddingsArguments& args) {
  for_each_row(pool, args.rows, [&, size = args.size](int64_t row) {
    const int64_t id = args.ids[row];
    if (id >= 0 && id < args.num_ids)
      combine_rows(args.x + row * size, args.table + id * size, size, add);
  });
}

// The variance has a pass of its own. E[x^2] - mean^2 would cancel where the mean is large.
void add_layer_norm(ThreadPool& pool, const LayerNormArguments& args) {
  for_each_row(pool, args.rows, [args](int64_t row) {
    const int64_t size = args.size;
    float* x = args.residual + row * size;
    Vec sum{};
    for (int64_t i = 0; i < size; i += kLanes) {
      Vec total = load(x + i, size - i);
      if (args.update) total += load(args.update + row * size + i, size - i);
      store(x + i, total, size - i);
      sum += total;
    }
    const float mean = reduce_sum(sum) / size;
    const float scale = 1 / std::sqrt(sum_of_squares(x, size, mean) / size + float(args.epsilon));
    for (int64_t i = 0; i < size; i += kLanes) {
      const int64_t count = size - i;
      const Vec normed = (load(x + i, count) - mean) * scale;
      const Vec bias = load(args.bias + i, count);
      store(x + i, multiply_add(normed, load(args.weight + i, count), bias), count);
    }
  });
}

void pool_tokens(ThreadPool& pool, const PoolingArguments& args) {
  auto maximum_or_nan = [](Vec a, Vec b) { return ((b > a) | (b != b)) ? b : a; };
  pool.parallel_for(args.num_sequences, [&, size = args.size](int64_t sequence) {
    float* out = args.out + sequence * size;
    int64_t start = args.starts[sequence];
    int64_t end = args.ends[sequence];
    if (start >= end) return std::fill(out, out + size, 0.f);
    if (args.mode == PoolingMode::kFirst) end = start + 1;
    if (args.mode == PoolingMode::kLast) start = end - 1;

    std::copy_n(args.hidden + start * size, size, out);
    for (int64_t token = start + 1; token < end; ++token) {
      if (args.mode == PoolingMode::kMax) {
        combine_rows(out, args.hidden + token * size, size, maximum_or_nan);
      } else {
        combine_rows(out, args.hidden + token * size, size, add);
      }
    }
    if (args.mode == PoolingMode::kMean)
      for (int64_t i = 0; i < size; ++i) out[i] /= end - start;
  });
}

void l2_normalize(ThreadPool& pool, const L2NormArguments& args) {
  for_each_row(pool, args.rows, [&, size = args.size](int64_t row) {
    const float* x = args.x + row * size;
    // std::max returns its first argument if that is NaN.
    const float norm = std::max<float>(std::sqrt(sum_of_squares(x, size)), args.min_norm);
    for (int64_t i = 0; i < size; i += kLanes)
      store(args.out + row * size + i, load(x + i, size - i) / norm, size - i);
  });
}

}  // namespace

EXPORT_KERNEL(add_embeddings)
EXPORT_KERNEL(add_layer_norm)
EXPORT_KERNEL(pool_tokens)
EXPORT_KERNEL(l2_normalize)
