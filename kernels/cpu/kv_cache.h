// The layout of the paged KV cache, which rope.cpp writes and attention reads.
#pragma once

#include "kernel.h"

// The scheduler's blocks are stored as pages of a fixed size, so that the arithmetic is the same
// for every block size.
constexpr int64_t kPageTokens = 16;
constexpr int64_t kHeadPadding = 16;   // A cached head is padded to a multiple of this.
constexpr int64_t kMaxHeadSize = 512;  // This is MAX_HEAD_SIZE in layer_types.py.

// One layer's cache and the shape of its heads, as the kernels' arguments give them.
struct LayerCache {
  void* cache;
  DType cache_dtype;
  int64_t block_size;    // In tokens. It is a power of two, and at least kPageTokens.
  int64_t block_stride;  // In elements. Other layers' blocks may lie between this layer's.
  int64_t num_heads;
  int64_t num_kv_heads;
  int64_t head_size;
  // The floats in a token's row of `qkv`. A layer that reads another's cache has only queries.
  int64_t qkv_width;
  FIELDS(cache, cache_dtype, block_size, block_stride, num_heads, num_kv_heads, head_size,
         qkv_width)
};

// A view of one layer's paged KV cache. A block's layout is [pages, KV heads, keys then values].
//
// Keys and values are both stored as Tile reads them (see interleaved_offset). Attention sums keys
// over the head dimension, so they are [head size, tokens]. It sums values over the tokens, so they
// are [tokens, head size]. In int8, a float scale for each key follows them, and then one for each
// value.
template <class T>
struct KvCache {
  static constexpr bool kHasScales = std::is_same_v<T, int8_t>;

  T* data;
  int64_t block_stride;
  int64_t num_kv_heads;
  int64_t padded_head_size;

  explicit KvCache(const LayerCache& layer)
      : data(static_cast<T*>(layer.cache)),
        block_stride(layer.block_stride),
        num_kv_heads(layer.num_kv_heads),
        padded_head_size(round_up(layer.head_size, kHeadPadding)) {}

  // Returns the start of one KV head's part of the page that holds a block's token.
  T* page(int64_t block, uint64_t token, int64_t kv_head) const {
    constexpr size_t kScaleBytes = kHasScales ? sizeof(float) : 0;
    const int64_t part = token / kPageTokens * num_kv_heads + kv_head;
    return data + block * block_stride + part * 2 * kPageTokens * (padded_head_size + kScaleBytes);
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
