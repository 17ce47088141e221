// What the kernels share: the calling convention and the layout of the KV cache.
//
// A kernel is `void name(Pool&, const Arguments&)`. Every field of its arguments is 8 bytes wide,
// and backend.py passes them in the order declared. Activations are contiguous rows of float.
#pragma once

#include <cmath>

#include "pool.h"
#include "tile.h"

#pragma GCC visibility push(default)
extern "C" {
void pack(Pool&, const struct PackArguments&);
void embed(Pool&, const struct EmbedArguments&);
void linear(Pool&, const struct LinearArguments&);
void add_lora(Pool&, const struct LoraArguments&);
void add_rms_norm(Pool&, const struct NormArguments&);
void gated(Pool&, const struct GateArguments&);
void rotate_and_cache(Pool&, const struct RotaryArguments&);
void attention(Pool&, const struct AttentionArguments&);
void rank_sum(Pool&, const struct RankSumArguments&);
void mask(Pool&, const struct MaskArguments&);
void sample(Pool&, const struct SampleArguments&);
}
#pragma GCC visibility pop

struct RankLost {};

// Shares out rows in groups large enough to be worth a hand-over between threads.
template <class Body>
void for_each_row(Pool& pool, int64_t rows, Body body) {
  constexpr int64_t kGroup = 4;
  pool.for_each(ceil_div(rows, kGroup), [&](int64_t group) {
    for (int64_t row = group * kGroup; row < std::min(rows, (group + 1) * kGroup); ++row) body(row);
  });
}

// out = x / rms(x) * weight. `out` may be `x`.
inline void rms_norm(const float* x, const float* weight, int64_t size, float epsilon, float* out) {
  Vec squares{};
  for (int64_t i = 0; i < size; i += kLanes) {
    Vec v = load(x + i, size - i);
    squares = multiply_add(v, v, squares);
  }
  float scale = 1 / std::sqrt(sum_of(squares) / size + epsilon);
  for (int64_t i = 0; i < size; i += kLanes)
    store(out + i, load(x + i, size - i) * scale * load(weight + i, size - i), size - i);
}

// A block is cut into pages of 16 tokens, so the arithmetic is the same for every block size.
constexpr int64_t kPage = 16;
constexpr int64_t kMaxHeadSize = 256;

// One layer's cache: [page][kv head][keys, values]. Both halves are operands for Tile, with the
// head size padded to a multiple of 16: keys sum over the head, and values over the tokens.
// In int8, the scales of the page's keys follow them, and then those of its values.
template <class T>
struct Cache {
  static constexpr bool kHasScales = std::is_same_v<T, int8_t>;

  T* data;
  int64_t kv_heads, width;

  Cache(void* data, int64_t kv_heads, int64_t head_size)
      : data(static_cast<T*>(data)), kv_heads(kv_heads), width(round_up(head_size, 16)) {}

  T* page(int64_t index, int64_t head) const {
    return data + (index * kv_heads + head) * 2 * kPage * (width + kHasScales * sizeof(float));
  }
  // Offsets within a page.
  int64_t key(int64_t token, int64_t i) const { return interleave<T>(i, token, kPage); }
  int64_t value(int64_t token, int64_t i) const {
    return kPage * width + interleave<T>(token, i, width);
  }
  int64_t key_scale(int64_t token) const { return 2 * kPage * width + token * sizeof(float); }
  int64_t value_scale(int64_t token) const { return key_scale(kPage + token); }
};
