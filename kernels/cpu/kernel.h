// Declares the kernels, and defines what several of them share: a parallel loop over rows, RMSNorm,
// and the layout of the paged KV cache.
//
// Every kernel is `void name(ThreadPool&, const Arguments&)`. Each field of an arguments struct is
// 8 bytes wide, and backend.py passes the fields in the order of their declaration. Activations are
// contiguous rows of float. kernels/interface.py specifies what each kernel computes.
#pragma once

#include <cmath>

#include "pool.h"
#include "tile.h"

#pragma GCC visibility push(default)
extern "C" {
void pack(ThreadPool&, const struct PackArguments&);
void embed(ThreadPool&, const struct EmbedArguments&);
void linear(ThreadPool&, const struct LinearArguments&);
void add_lora(ThreadPool&, const struct LoraArguments&);
void add_rms_norm(ThreadPool&, const struct NormArguments&);
void act_and_mul(ThreadPool&, const struct ActAndMulArguments&);
void rope_and_cache(ThreadPool&, const struct RopeArguments&);
void attention(ThreadPool&, const struct AttentionArguments&);
void all_reduce(ThreadPool&, const struct AllReduceArguments&);
void apply_token_bitmask(ThreadPool&, const struct BitmaskArguments&);
void sample(ThreadPool&, const struct SampleArguments&);
}
#pragma GCC visibility pop

// all_reduce throws this when another rank has exited. Python sees it as RankLostError.
struct RankLost {};

// Runs `body(row)` for every row, in parallel. A task has several rows, because one row is too
// little work to pay for handing it to another thread.
template <class Body>
void for_each_row(ThreadPool& pool, int64_t rows, Body body) {
  constexpr int64_t kRowsPerTask = 4;
  pool.parallel_for(ceil_div(rows, kRowsPerTask), [&](int64_t task) {
    for (int64_t row = task * kRowsPerTask; row < std::min(rows, (task + 1) * kRowsPerTask); ++row)
      body(row);
  });
}

// Computes out = x / rms(x) * weight. All three are [size], and `out` may be `x`.
inline void rms_norm(const float* x, const float* weight, int64_t size, float epsilon, float* out) {
  Vec squares{};
  for (int64_t i = 0; i < size; i += kLanes) {
    Vec v = load(x + i, size - i);
    squares = multiply_add(v, v, squares);
  }
  float scale = 1 / std::sqrt(reduce_sum(squares) / size + epsilon);
  for (int64_t i = 0; i < size; i += kLanes)
    store(out + i, load(x + i, size - i) * scale * load(weight + i, size - i), size - i);
}

// The scheduler's blocks are stored as pages of a fixed size, so that the arithmetic is the same
// for every block size.
constexpr int64_t kPageTokens = 16;
constexpr int64_t kMaxHeadSize = 256;  // This is MAX_HEAD_SIZE in interface.py.

// A view of one layer's paged KV cache, whose layout is [pages, KV heads, keys then values].
//
// Keys and values are both stored as Tile reads them (see interleaved_offset). Attention sums keys
// over the head dimension, so they are [head size, tokens]. It sums values over the tokens, so they
// are [tokens, head size]. In int8, a float scale for each key follows them, and then one for each
// value.
template <class T>
struct KvCache {
  static constexpr bool kHasScales = std::is_same_v<T, int8_t>;

  T* data;
  int64_t num_kv_heads;
  int64_t padded_head_size;

  KvCache(void* data, int64_t num_kv_heads, int64_t head_size)
      : data(static_cast<T*>(data)),
        num_kv_heads(num_kv_heads),
        padded_head_size(round_up(head_size, 16)) {}

  // Returns the start of one KV head's part of a page.
  T* page(int64_t index, int64_t kv_head) const {
    constexpr size_t kScaleBytes = kHasScales ? sizeof(float) : 0;
    return data +
           (index * num_kv_heads + kv_head) * 2 * kPageTokens * (padded_head_size + kScaleBytes);
  }

  // The offsets below are from `page()`. `token` is within the page, and `dim` within the head.
  int64_t key_offset(int64_t token, int64_t dim) const {
    return interleaved_offset<T>(dim, token, kPageTokens);
  }
  int64_t value_offset(int64_t token, int64_t dim) const {
    return kPageTokens * padded_head_size + interleaved_offset<T>(token, dim, padded_head_size);
  }
  int64_t key_scale_offset(int64_t token) const {
    return 2 * kPageTokens * padded_head_size + token * sizeof(float);
  }
  int64_t value_scale_offset(int64_t token) const { return key_scale_offset(kPageTokens + token); }
};
