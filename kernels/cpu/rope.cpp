// Prepares a step's attention: QK-norm, rotary position embedding, and the write to the KV cache.
#include "kernel.h"

struct RotaryArguments {
  void* cache;
  Format format;
  int64_t heads, kv_heads, head_size;
  float* qkv;  // [tokens, heads + 2 * kv_heads, head_size]
  int64_t tokens;
  const int32_t *rotation_rows, *slot_mapping;  // [tokens]
  const float* rotations;                      // [any, rotated]: cosines, then sines
  int64_t rotated;                             // the elements at a head's start that turn
  const float *query_norm, *key_norm;          // [head_size], or null
  double epsilon;
};

namespace {

void rotate(const RotaryArguments& a, float* head, const float* norm, int64_t row) {
  if (norm) rms_norm(head, norm, a.head_size, a.epsilon, head);
  const int64_t half = a.rotated / 2;
  const float* rotation = a.rotations + row * a.rotated;
  for (int64_t i = 0; i < half; i += kLanes) {
    const int64_t left = half - i;
    Vec cos = load(rotation + i, left), sin = load(rotation + half + i, left);
    Vec x = load(head + i, left), y = load(head + half + i, left);
    store(head + i, x * cos - y * sin, left);
    store(head + half + i, y * cos + x * sin, left);
  }
}

template <class T>
void write_token(const Cache<T> cache, int64_t slot, int64_t head, float* key, const float* value,
                 int64_t head_size) {
  T keys[kMaxHeadSize], values[kMaxHeadSize];
  T* page = cache.page(slot / kPage, head);
  // A value that is not finite moves its fault to the key; interface.py says why.
  if constexpr (Cache<T>::kHasScales) {
    const float scale = round_to_int8(value, head_size, values, cache.width), fault = scale * 0;
    write(page + cache.value_scale(slot % kPage), fault == 0 ? scale : 0.f);
    write(page + cache.key_scale(slot % kPage),
          round_to_int8(key, head_size, keys, cache.width) + fault);
  } else {
    convert(value, head_size, values, cache.width);
    Vec zeros{};
    for (int64_t i = 0; i < cache.width; i += kLanes) zeros += load(values + i) * 0.f;
    if (float fault = sum_of(zeros); fault != 0) {
      key[0] = fault;
      std::fill_n(values, cache.width, T{});
    }
    convert(key, head_size, keys, cache.width);
  }

  for (int64_t i = 0; i < cache.width; i += kDepth<T>)
    std::memcpy(page + cache.key(slot % kPage, i), keys + i, sizeof(T) * kDepth<T>);
  for (int64_t i = 0; i < cache.width; ++i) page[cache.value(slot % kPage, i)] = values[i];
}

}  // namespace

void rotate_and_cache(Pool& pool, const RotaryArguments& a) {
  with_any_format(a.format, [&](auto zero) {
    const Cache<decltype(zero)> cache(a.cache, a.kv_heads, a.head_size);
    for_each_row(pool, a.tokens, [&](int64_t token) {
      float* head = a.qkv + token * (a.heads + 2 * a.kv_heads) * a.head_size;
      for (int64_t h = 0; h < a.heads; ++h, head += a.head_size)
        rotate(a, head, a.query_norm, a.rotation_rows[token]);
      for (int64_t h = 0; h < a.kv_heads; ++h, head += a.head_size) {
        rotate(a, head, a.key_norm, a.rotation_rows[token]);
        const float* value = head + a.kv_heads * a.head_size;
        write_token(cache, a.slot_mapping[token], h, head, value, a.head_size);
      }
    });
  });
}
