// The arithmetic of attention: a tile of queries over one segment of keys, and the merge of segments.
//
// The keys are cut into segments at fixed positions. A segment's softmax is computed from nothing
// but its own scores, and the segments are merged from first to last. A masked key adds an exact
// zero, and merging a masked segment changes nothing. So a query's result has the same bits in
// prefill and in decode, in any tile, and whether one thread or many computed its segments.
#pragma once

#include "kv_cache.h"

// A sequence of 4,096 tokens has 32 segments, so even one KV head keeps that many threads busy.
constexpr int64_t kSegmentKeys = 128;
constexpr int kTileRows = 6;
constexpr int kMaxTileVectors = 4;

// How a product of a query and a key becomes a score. It mirrors AttentionParams in interface.py.
struct Scoring {
  double scale;
  double softcap;              // 0 means none.
  const float* position_bias;  // [num_heads, 2 * bias_reach + 1], or null
  int64_t bias_reach;
  FIELDS(scale, softcap, position_bias, bias_reach)
};

// The denominator of a softmax over some keys. Scores are in units of ln(2), to suit exp2.
struct Softmax {
  Vec weight_sum;   // The sum of the weights, as a partial sum in each lane.
  float max_score;  // The highest score, which has weight 1.
};

// Its maximum is finite, so that a masked segment gives no NaN.
constexpr Softmax kNoKeys{Vec{}, -1e30f};

// The factors that bring the sums of earlier keys and of later keys to a common maximum.
struct Merge {
  float earlier;
  float later;

  Vec operator()(Vec earlier_sum, Vec later_sum) const {
    return multiply_add(earlier_sum, splat(earlier), later_sum * later);
  }
};

// Adds the `later` keys to `total`. Returns the function that does the same for their values.
inline Merge merge_softmax(Softmax& total, const Softmax& later) {
  const float factor = fast_exp2(splat(-std::abs(total.max_score - later.max_score)))[0];
  const Merge merge = later.max_score > total.max_score ? Merge{factor, 1} : Merge{1, factor};
  total.weight_sum = merge(total.weight_sum, later.weight_sum);
  total.max_score = std::max(total.max_score, later.max_score);
  return merge;
}

// One row's query, and its attention over the segments so far. T is the cache's type.
template <class T>
struct alignas(64) QueryState {
  Softmax softmax;
  int64_t sequence;
  int64_t head;
  int64_t position;
  int64_t key_begin;  // The query sees the positions in [key_begin, key_end).
  int64_t key_end;
  alignas(64) LeftOperand<T> query[kMaxHeadSize];
  float accumulator[kMaxHeadSize];  // The sum of weight * value.
};

// Adds one segment of keys to a tile of `Rows` queries. Here a `key` is an index within the segment.
template <class T, int Rows>
class SegmentTile {
 public:
  // `pages` has the segment's pages, and those of one more strip for prefetching. The last query
  // sees `num_keys` keys, and no query sees more. `start` is the position of the first key.
  SegmentTile(KvCache<T> cache, const T* const* pages, int64_t start, int64_t num_keys,
              QueryState<T>* queries)
      : cache_(cache), pages_(pages), start_(start), num_keys_(num_keys), queries_(queries) {}

  void attend(const Scoring& scoring, bool should_prefetch) {
    compute_scores(scoring.scale * kLog2E, should_prefetch);
    if (scoring.softcap) apply_softcap(scoring.softcap * kLog2E);
    if (scoring.position_bias) add_position_bias(scoring);
    compute_weights();
    int64_t dim = 0;
    for (; dim + kStrip <= cache_.padded_head_size; dim += kStrip) accumulate_values<kVectors>(dim);
    for (; dim < cache_.padded_head_size; dim += kLanes) accumulate_values<1>(dim);
  }

 private:
  static constexpr int kVectors =
      max_tile_vectors(Rows, Isa::kFloatSpareRegisters, kMaxTileVectors);
  // A register tile covers a strip of this many keys, or of this many elements of the head.
  static constexpr int kStrip = kVectors * kLanes;

  // For an int8 cache, multiplies `v` by the scales [kLanes] at `scale_offset` in the key's page.
  Vec apply_scales(Vec v, [[maybe_unused]] int64_t key,
                   [[maybe_unused]] int64_t scale_offset) const {
    if constexpr (KvCache<T>::kHasScales) {
      return v * read<Vec>(pages_[key / kPageTokens] + scale_offset);
    } else {
      return v;
    }
  }

  // Computes scores = queries @ keys.T * scale. With `should_prefetch`, it also prefetches each
  // strip's values and the next strip's keys.
  void compute_scores(float scale, bool should_prefetch) {
    for (int64_t first_key = 0; first_key < num_keys_; first_key += kStrip) {
      const T* keys[kVectors];
      const T* next_keys[kVectors];
      unroll<kVectors>([&](int v) {
        auto key_address = [&](int64_t key) {
          return pages_[key / kPageTokens] + cache_.key_offset(key % kPageTokens, 0);
        };
        keys[v] = key_address(first_key + v * kLanes);
        next_keys[v] = key_address(first_key + kStrip + v * kLanes);
      });
      Tile<T, Rows, kVectors> tile;
      for (int64_t dim = 0; dim < cache_.padded_head_size; dim += kTermsPerLane<T>) {
        if (should_prefetch)
          unroll<kVectors>([&](int v) {
            // A vector that does not start a page shares its cache line with the vector before it.
            if (v * kLanes % kPageTokens != 0) return;
            prefetch(keys[v] + (cache_.padded_head_size + dim) * kPageTokens);
            prefetch(next_keys[v] + dim * kPageTokens);
          });
        tile.accumulate([&](int row) { return queries_[row].query + dim; },
                        [&](int v) { return keys[v] + dim * kPageTokens; });
      }
      tile.for_each_sum([&](int row, int v, Vec sum) {
        const int64_t key = first_key + v * kLanes;
        const int64_t scale_offset = cache_.key_scale_offset(key % kPageTokens);
        store(scores_[row] + key, apply_scales(sum * scale, key, scale_offset));
      });
    }
  }

  void apply_softcap(float cap) {
    // tanh(z) = 1 - 2 / (1 + e^(2z))
    const float exponent_scale = 2 * kLog2E / cap;
    for (float* scores : scores_)
      for (int64_t key = 0; key < num_keys_; key += kLanes) {
        const Vec tanh = 1.f - 2.f / (1.f + fast_exp2(load(scores + key) * exponent_scale));
        store(scores + key, tanh * cap);
      }
  }

  void add_position_bias(const Scoring& scoring) {
    const int64_t width = 2 * scoring.bias_reach + 1;
    for (int row = 0; row < Rows; ++row) {
      const float* biases = scoring.position_bias + queries_[row].head * width;
      for (int64_t key = 0; key < num_keys_; key += kLanes) {
        const int64_t column = scoring.bias_reach + start_ + key - queries_[row].position;
        Vec bias{};
        if (column >= 0 && column + kLanes <= width) {
          bias = load(biases + column);
        } else {
          for (int lane = 0; lane < kLanes; ++lane)
            bias[lane] = biases[std::clamp<int64_t>(column + lane, 0, width - 1)];
        }
        store(scores_[row] + key, load(scores_[row] + key) + bias * kLog2E);
      }
    }
  }

  // Masks the scores, turns them into weights, and merges their softmax into each query's.
  void compute_weights() {
    Softmax softmax[Rows];
    for (int row = 0; row < Rows; ++row) {
      const int32_t begin = queries_[row].key_begin - start_;
      const int32_t end = queries_[row].key_end - start_;
      Vec lane_max = splat(kNoKeys.max_score);
      for (int64_t key = 0; key < num_keys_; key += kLanes) {
        Vec score = load(scores_[row] + key);
        if (key < begin || key + kLanes > end) {
          const Ints lane_keys = lane_indices() + int32_t(key);
          score = ((lane_keys >= begin) & (lane_keys < end)) ? score : splat(-kInfinity);
          store(scores_[row] + key, score);
        }
        lane_max = maximum(lane_max, score);
      }
      softmax[row] = {Vec{}, reduce_max(lane_max)};
    }
    for (int row = 0; row < Rows; ++row) {
      for (int64_t key = 0; key < num_keys_; key += kLanes) {
        const Vec weight = fast_exp2(load(scores_[row] + key) - softmax[row].max_score);
        // An int8 value's scale is folded into its weight.
        const int64_t scale_offset = cache_.value_scale_offset(key % kPageTokens);
        store(weights_[row] + key, apply_scales(weight, key, scale_offset));
        softmax[row].weight_sum += weight;
      }
      merges_[row] = merge_softmax(queries_[row].softmax, softmax[row]);
    }
  }

  // Merges weights @ values into the accumulators, for Vectors * kLanes elements of the head from
  // `first_dim` on.
  template <int Vectors>
  void accumulate_values(int64_t first_dim) {
    Tile<T, Rows, Vectors> tile;
    int64_t key = 0;
    while (key < num_keys_) {
      const T* values = pages_[key / kPageTokens] + cache_.value_offset(0, first_dim);
      const int64_t page_end = std::min(num_keys_, key + kPageTokens);
      for (; key < page_end; key += kTermsPerLane<T>) {
        tile.accumulate([&](int row) { return weights_[row] + key; },
                        [&](int v) { return values + v * kLanes * kTermsPerLane<T>; });
        values += cache_.padded_head_size * kTermsPerLane<T>;
      }
    }
    tile.for_each_sum([&](int row, int v, Vec sum) {
      float* accumulator = queries_[row].accumulator + first_dim + v * kLanes;
      store(accumulator, merges_[row](load(accumulator), sum));
    });
  }

  const KvCache<T> cache_;
  const T* const* const pages_;
  const int64_t start_;
  const int64_t num_keys_;
  QueryState<T>* const queries_;  // [Rows]
  alignas(64) float scores_[Rows][kSegmentKeys];
  alignas(64) LeftOperand<T> weights_[Rows][kSegmentKeys];
  Merge merges_[Rows];
};

// The tile is a local variable here, so that the compiler knows that no store changes its members.
template <class T, int Rows>
[[gnu::flatten, gnu::noinline]] void attend_tile(KvCache<T> cache, const T* const* pages,
                                                 int64_t start, int64_t num_keys,
                                                 QueryState<T>* queries, const Scoring& scoring,
                                                 bool should_prefetch) {
  SegmentTile<T, Rows>(cache, pages, start, num_keys, queries).attend(scoring, should_prefetch);
}
