// Prepares a step's attention in one pass over each token. It applies QK-norm and the rotary
// position embedding (RoPE) to the queries and keys in place, and then writes the keys and values
// to the paged KV cache, in the cache's dtype and layout.
#include "kv_cache.h"

// The arguments of `rope_and_cache`.
struct RopeArguments {
  LayerCache layer;
  float* qkv;  // [num_tokens, qkv_width]
  int64_t num_tokens;
  const int32_t* rope_rows;     // [num_tokens]: each token's row of `rope_table`.
  const int32_t* slot_mapping;  // [num_tokens]: each token's slot in the cache.
  const float* rope_table;      // [positions, rotary_size]: a row has cosines and then sines.
  int64_t rotary_size;          // RoPE applies to this many elements at the start of a head.
  const float* query_norm;      // [head_size], or null
  const float* key_norm;        // [head_size], or null
  double epsilon;
  const float* value_norm;  // [head_size], or null
  double value_epsilon;
  FIELDS(layer, qkv, num_tokens, rope_rows, slot_mapping, rope_table, rotary_size, query_norm,
         key_norm, epsilon, value_norm, value_epsilon)
};

namespace {

// Applies RMSNorm, unless `norm_weight` is null, and then RoPE to `head` [head_size] in place.
void norm_and_rope(const RopeArguments& args, float* head, const float* norm_weight,
                   int64_t rope_row) {
  if (norm_weight) rms_norm(head, norm_weight, args.layer.head_size, args.epsilon, head);
  const int64_t half = args.rotary_size / 2;
  const float* cos_sin = args.rope_table + rope_row * args.rotary_size;
  for (int64_t i = 0; i < half; i += kLanes) {
    const int64_t remaining = half - i;
    Vec cos = load(cos_sin + i, remaining);
    Vec sin = load(cos_sin + half + i, remaining);
    Vec x1 = load(head + i, remaining);
    Vec x2 = load(head + half + i, remaining);
    store(head + i, x1 * cos - x2 * sin, remaining);
    store(head + half + i, x2 * cos + x1 * sin, remaining);
  }
}

// Writes one token's `key` and `value`, both [head_size], to its slot in the cache.
//
// A value that is not finite is cached as zero, and its key as NaN. interface.py says why. The
// tests for that multiply by zero, which gives NaN exactly for a number that is not finite.
template <class T>
void write_to_cache(const LayerCache& layer, int64_t slot, int64_t kv_head, float* key,
                    const float* value) {
  const KvCache<T> cache(layer);
  const int64_t head_size = layer.head_size;
  T stored_key[kMaxHeadSize];
  T stored_value[kMaxHeadSize];
  T* page = cache.page(slot / layer.block_size, slot % layer.block_size, kv_head);
  if constexpr (KvCache<T>::kHasScales) {
    const int64_t padded_size = cache.padded_head_size;
    const float key_scale = quantize_int8(key, head_size, stored_key, padded_size).scale;
    const float value_scale = quantize_int8(value, head_size, stored_value, padded_size).scale;
    const float zero_or_nan = value_scale * 0;
    write(page + cache.value_scale_offset(slot % kPageTokens),
          zero_or_nan == 0 ? value_scale : 0.f);
    write(page + cache.key_scale_offset(slot % kPageTokens), key_scale + zero_or_nan);
  } else {
    // A finite value can overflow in the cache's dtype, so it is checked after the conversion.
    convert(value, head_size, stored_value, cache.padded_head_size);
    Vec times_zero{};
    for (int64_t i = 0; i < cache.padded_head_size; i += kLanes)
      times_zero += load(stored_value + i) * 0.f;
    const float zero_or_nan = reduce_sum(times_zero);
    if (zero_or_nan != 0) {
      key[0] = zero_or_nan;
      std::fill_n(stored_value, cache.padded_head_size, T{});
    }
    convert(key, head_size, stored_key, cache.padded_head_size);
  }

  for (int64_t i = 0; i < cache.padded_head_size; i += kTermsPerLane<T>)
    std::memcpy(page + cache.key_offset(slot % kPageTokens, i), stored_key + i,
                sizeof(T) * kTermsPerLane<T>);
  for (int64_t i = 0; i < cache.padded_head_size; ++i)
    page[cache.value_offset(slot % kPageTokens, i)] = stored_value[i];
}

void rope_and_cache(ThreadPool& pool, const RopeArguments& args) {
  const LayerCache& layer = args.layer;
  const bool has_keys = layer.qkv_width > layer.num_heads * layer.head_size;
  dispatch_dtype(layer.cache_dtype, [&](auto zero) {
    using T = decltype(zero);
    for_each_row(pool, args.num_tokens, [&](int64_t token) {
      // `head` moves through the token's query heads, and then through its key heads.
      float* head = args.qkv + token * layer.qkv_width;
      for (int64_t query_head = 0; query_head < layer.num_heads; ++query_head) {
        norm_and_rope(args, head, args.query_norm, args.rope_rows[token]);
        head += layer.head_size;
      }
      if (!has_keys) return;
      for (int64_t kv_head = 0; kv_head < layer.num_kv_heads; ++kv_head) {
        norm_and_rope(args, head, args.key_norm, args.rope_rows[token]);
        float* value = head + layer.num_kv_heads * layer.head_size;
        if (args.value_norm)
          rms_norm(value, args.value_norm, layer.head_size, args.value_epsilon, value);
        write_to_cache<T>(layer, args.slot_mapping[token], kv_head, head, value);
        head += layer.head_size;
      }
    });
  });
}

}  // namespace

EXPORT_KERNEL(rope_and_cache)
