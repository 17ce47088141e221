// The arithmetic of attention: a tile of queries over a segment of keys, and the segments' merge.
//
// The keys are cut into segments at fixed positions. A segment's softmax is computed from nothing
// but its own scores, and the segments are merged from first to last. A masked key adds an exact
// zero, and merging a masked segment changes nothing. So a query's result has the same bits in
// prefill and in decode, in any tile, and whether one thread or many computed its segments.
#pragma once

#include "kv_cache.h"

// A sequence of 4,096 tokens has 32 segments, so even one KV head keeps that many threads busy. A
// layer with a sliding window has only the segments of its window, and as much less work.
constexpr int64_t kSegmentKeys = 128;
constexpr int kTileRows = Isa::kAttentionTileRows;
constexpr int kMaxTileVectors = 4;

// How a product of a query and a key becomes a score. It mirrors Python's AttentionParams.
struct Scoring {
  double scale;
  double softcap;              // 0 means none.
  const float* position_bias;  // [num_heads, 2 * bias_reach + 1], or null
  int64_t bias_reach;
  FIELDS(scale, softcap, position_bias, bias_reach)
};

// The denominator of a softmax over some keys. Scores are multiplied by log2(e), for exp2.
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

// One segment of one KV head's keys and values. Here a `key` is an index within the segment.
template <class T>
struct Segment {
  KvCache<T> cache;
  const T* const* pages;  // The segment's pages, and then the next segment's for prefetching.
  int64_t start;          // The position of the first key.
  int64_t first_key;      // It starts a page. The keys before it are behind every query's window.
  int64_t num_keys;       // The tile's last query sees this many keys, and no query sees more.

  const T* page_of(uint64_t key) const { return pages[key / kPageTokens]; }
  const T* key_address(uint64_t key) const {
    return page_of(key) + cache.key_offset(key % kPageTokens, 0);
  }

  // In an int8 cache, these multiply `v` by the scales of kLanes keys or values, from `key` on.
  Vec scale_as_keys(Vec v, [[maybe_unused]] uint64_t key) const {
    if constexpr (KvCache<T>::kHasScales)
      v *= read<Vec>(page_of(key) + cache.key_scale_offset(key % kPageTokens));
    return v;
  }

  Vec scale_as_values(Vec v, [[maybe_unused]] uint64_t key) const {
    if constexpr (KvCache<T>::kHasScales)
      v *= read<Vec>(page_of(key) + cache.value_scale_offset(key % kPageTokens));
    return v;
  }
};

// One row's scores for the keys of a segment, and the weights that the softmax makes of them.
template <class T>
struct alignas(64) SegmentRow {
  float scores[kSegmentKeys];
  LeftOperand<T> weights[kSegmentKeys];
  Merge merge;
};

// The two register tiles are functions of their own. Inlined, they would spill their sums on AVX2.

// Computes scores = queries @ keys.T * scale, for a strip of keys from `first_key` on. With
// `should_prefetch`, it also prefetches the strip's values and the next strip's keys.
template <class T, int Rows, int Vectors>
[[gnu::flatten, gnu::noinline]] void score_tile(const Segment<T>& segment, int64_t first_key,
                                                const QueryState<T>* queries, float scale,
                                                bool should_prefetch, SegmentRow<T>* rows) {
  const int64_t head_size = segment.cache.padded_head_size;
  const T* keys[Vectors];
  const T* next_keys[Vectors];
  unroll<Vectors>([&](int v) {
    keys[v] = segment.key_address(first_key + v * kLanes);
    next_keys[v] = segment.key_address(first_key + (Vectors + v) * kLanes);
  });
  Tile<T, Rows, Vectors> tile;
  int64_t dim = 0;
  do {
    if (should_prefetch)
      unroll<Vectors>([&](int v) {
        // A vector that does not start a page shares its cache line with the vector before it.
        if (v * kLanes % kPageTokens != 0) return;
        prefetch(keys[v] + (head_size + dim) * kPageTokens);
        prefetch(next_keys[v] + dim * kPageTokens);
      });
    tile.accumulate([&](int row) { return queries[row].query + dim; },
                    [&](int v) { return keys[v] + dim * kPageTokens; });
    dim += kTermsPerLane<T>;
  } while (dim < head_size);
  tile.for_each_sum([&](int row, int v, Vec sum) {
    const int64_t key = first_key + v * kLanes;
    store(rows[row].scores + key, segment.scale_as_keys(sum * scale, key));
  });
}

// Merges weights @ values into the accumulators, for a strip of the head from `first_dim` on. With
// `should_prefetch`, it prefetches as many bytes of the next segment's keys as it reads.
template <class T, int Rows, int Vectors>
[[gnu::flatten, gnu::noinline]] void value_tile(const Segment<T>& segment, int64_t first_dim,
                                                const SegmentRow<T>* rows, bool should_prefetch,
                                                QueryState<T>* queries) {
  constexpr int64_t kStepElements = Vectors * kLanes * kTermsPerLane<T>;
  constexpr int64_t kLineElements = kCacheLineBytes / sizeof(T);
  const KvCache<T> cache = segment.cache;
  Tile<T, Rows, Vectors> tile;
  int64_t key = segment.first_key;
  do {
    const T* values = segment.page_of(key) + cache.value_offset(0, first_dim);
    const T* next_keys = segment.page_of(kSegmentKeys + key) + first_dim * kPageTokens;
    const int64_t page_end = std::min(segment.num_keys, key + kPageTokens);
    do {
      if (should_prefetch)
        for (int64_t i = 0; i < kStepElements; i += kLineElements) prefetch(next_keys + i);
      tile.accumulate([&](int row) { return rows[row].weights + key; },
                      [&](int v) { return values + v * kLanes * kTermsPerLane<T>; });
      values += cache.padded_head_size * kTermsPerLane<T>;
      next_keys += kStepElements;
      key += kTermsPerLane<T>;
    } while (key < page_end);
  } while (key < segment.num_keys);
  tile.for_each_sum([&](int row, int v, Vec sum) {
    float* accumulator = queries[row].accumulator + first_dim + v * kLanes;
    store(accumulator, rows[row].merge(load(accumulator), sum));
  });
}

inline void apply_softcap(float cap, int64_t num_keys, float* scores) {
  for (int64_t key = 0; key < num_keys; key += kLanes)
    store(scores + key, soft_capped(load(scores + key), cap));
}

// `offset` is the position of the first key minus that of the query.
inline void add_position_bias(const Scoring& scoring, int64_t head, int64_t offset,
                              int64_t num_keys, float* scores) {
  const int64_t width = 2 * scoring.bias_reach + 1;
  const float* biases = scoring.position_bias + head * width;
  for (int64_t key = 0; key < num_keys; key += kLanes) {
    const int64_t column = scoring.bias_reach + offset + key;
    Vec bias{};
    if (column >= 0 && column + kLanes <= width) {
      bias = load(biases + column);
    } else {
      for (int lane = 0; lane < kLanes; ++lane)
        bias[lane] = biases[std::clamp<int64_t>(column + lane, 0, width - 1)];
    }
    store(scores + key, load(scores + key) + bias * kLog2E);
  }
}

// Sets the scores of the keys outside [begin, end) to -infinity, and returns the highest score.
inline float mask_scores(int32_t begin, int32_t end, int64_t num_keys, float* scores) {
  Vec lane_max = splat(kNoKeys.max_score);
  for (int64_t key = 0; key < num_keys; key += kLanes) {
    Vec score = load(scores + key);
    if (key < begin || key + kLanes > end) {
      const Ints lane_keys = lane_indices() + int32_t(key);
      score = ((lane_keys >= begin) & (lane_keys < end)) ? score : splat(-kInfinity);
      store(scores + key, score);
    }
    lane_max = maximum(lane_max, score);
  }
  return reduce_max(lane_max);
}

// Returns 2^x for x <= 0, as precisely as a weight for a cache of type T needs.
template <class T>
Vec weight_of(Vec x) {
  if constexpr (std::is_same_v<LeftOperand<T>, BFloat16>) return Isa::coarse_exp2(x);
  return x < -126.f ? Vec{} : exp2_in_range(x);
}

// Computes the weights of kLanes keys, from `key` on, and adds them to the softmax's sum.
template <class T>
void add_weights(const Segment<T>& segment, int64_t key, SegmentRow<T>& row, Softmax& softmax) {
  const Vec weight = weight_of<T>(load(row.scores + key) - softmax.max_score);
  // An int8 value's scale is folded into its weight.
  store(row.weights + key, segment.scale_as_values(weight, key));
  softmax.weight_sum += weight;
}

// Turns the scores of `rows` [num_rows] into weights, and merges their softmax into each query's.
template <class T>
[[gnu::flatten, gnu::noinline]] void compute_weights(const Segment<T> segment,
                                                     const Scoring& scoring, int num_rows,
                                                     SegmentRow<T>* rows, QueryState<T>* queries) {
  const int64_t first_key = segment.first_key;
  const int64_t start = segment.start + first_key;
  const int64_t num_keys = segment.num_keys - first_key;
  // All the maxima come first, so that one row's reduction overlaps with the next row's work.
  float max_scores[kTileRows];
  for (int row = 0; row < num_rows; ++row) {
    const QueryState<T>& query = queries[row];
    float* scores = rows[row].scores + first_key;
    if (scoring.softcap) apply_softcap(scoring.softcap * kLog2E, num_keys, scores);
    if (scoring.position_bias)
      add_position_bias(scoring, query.head, start - query.position, num_keys, scores);
    max_scores[row] = mask_scores(query.key_begin - start, query.key_end - start, num_keys, scores);
  }
  for (int row = 0; row < num_rows; ++row) {
    Softmax softmax{Vec{}, max_scores[row]};
    for (int64_t key = first_key; key < segment.num_keys; key += kLanes)
      add_weights(segment, key, rows[row], softmax);
    rows[row].merge = merge_softmax(queries[row].softmax, softmax);
  }
}

// Does the same as `compute_weights` for a segment of which every query sees every key, as it does
// in most. The loops have no masks and fixed lengths, and the results have the same bits.
template <class T, int Rows>
[[gnu::flatten, gnu::noinline]] void compute_unmasked_weights(const Segment<T> segment,
                                                              SegmentRow<T>* rows,
                                                              QueryState<T>* queries) {
  constexpr int kVectors = kSegmentKeys / kLanes;
  float max_scores[Rows];
  unroll<Rows>([&](int row) {
    const float* scores = rows[row].scores;
    Vec lane_max = splat(kNoKeys.max_score);
    unroll<kVectors>([&](int v) { lane_max = maximum(lane_max, load(scores + v * kLanes)); });
    max_scores[row] = reduce_max(lane_max);
  });
  for (int row = 0; row < Rows; ++row) {
    Softmax softmax{Vec{}, max_scores[row]};
    unroll<kVectors>([&](int v) { add_weights(segment, v * kLanes, rows[row], softmax); });
    rows[row].merge = merge_softmax(queries[row].softmax, softmax);
  }
}

// Adds a segment to `queries` [Rows].
//
// A group's first tile reads the segment from memory, and the others find it in the CPU's cache. To
// keep memory busy throughout, the first prefetches the values, and the last the next keys.
template <class T, int Rows>
void attend(const Segment<T>& segment, const Scoring& scoring, bool is_first_tile,
            bool is_last_tile, QueryState<T>* queries) {
  constexpr int kVectors = max_tile_vectors(Rows, Isa::kFloatSpareRegisters, kMaxTileVectors);
  constexpr int kStrip = kVectors * kLanes;
  const int64_t head_size = segment.cache.padded_head_size;
  const float scale = scoring.scale * kLog2E;

  SegmentRow<T> rows[Rows];
  for (int64_t key = segment.first_key / kStrip * kStrip; key < segment.num_keys; key += kStrip)
    score_tile<T, Rows, kVectors>(segment, key, queries, scale, is_first_tile, rows);
  bool is_unmasked = !scoring.softcap && !scoring.position_bias;
  unroll<Rows>([&](int row) {
    is_unmasked &= queries[row].key_begin <= segment.start;
    is_unmasked &= queries[row].key_end >= segment.start + kSegmentKeys;
  });
  if (is_unmasked) {
    compute_unmasked_weights<T, Rows>(segment, rows, queries);
  } else {
    compute_weights(segment, scoring, Rows, rows, queries);
  }
  int64_t dim = 0;
  for (; dim + kStrip <= head_size; dim += kStrip)
    value_tile<T, Rows, kVectors>(segment, dim, rows, is_last_tile, queries);
  for (; dim < head_size; dim += kLanes)
    value_tile<T, Rows, 1>(segment, dim, rows, is_last_tile, queries);
}
