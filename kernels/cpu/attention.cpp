// Causal attention that reads the paged KV cache in place, with an online softmax.
//
// A row is a (token, query head) pair. For one KV head, the rows of a batch are numbered
// token * group size + the query head's index in its group. A task takes consecutive rows of one KV
// head, so grouped-query heads share their reads of the cache. It goes through the keys one
// partition at a time. For each partition and each tile of rows it computes the scores, updates
// the softmax, and adds the weighted values.
//
// Prefill and decode are the same computation. Partitions start at fixed positions, and a masked
// key adds an exact zero, so a query's result does not depend on the other queries in its tile.
#include "kernel.h"

// The arguments of `attention`. The batch's tensors are those of Batch in interface.py.
struct AttentionArguments {
  void* cache;  // One layer's KvCache.
  DType cache_dtype;
  int64_t num_heads;
  int64_t num_kv_heads;
  int64_t head_size;
  const float* qkv;  // [tokens, num_heads + 2 * num_kv_heads, head_size]
  int64_t num_sequences;
  const int32_t* positions;     // [tokens]
  const int32_t* query_starts;  // [num_sequences + 1]
  const int32_t* table_rows;    // [num_sequences]
  const int32_t* block_tables;  // [max sequences, table_width]
  int64_t table_width;
  int64_t block_size;  // It is a power of two, and at least kPageTokens.
  int64_t window;      // The sliding window in keys, or 0 for none.
  float* out;          // [tokens, num_heads, head_size]
};

namespace {

constexpr int64_t kPartitionKeys = 256;  // The softmax is rescaled once for each partition.
constexpr int64_t kTaskRows = 48;        // This many rows share one pass over the cache.
constexpr int kTileRows = 6;
constexpr int kMaxTileVectors = 4;
// Sequences with a common prefix share a task up to this many rows. A higher limit would leave too
// few tasks for a machine with many cores.
constexpr int64_t kMaxSharedPrefixRows = 2 * kTileRows;

// Consecutive rows of one KV head. They may belong to several sequences with a common prefix.
struct AttentionTask {
  int64_t first_sequence;
  int64_t kv_head;
  int64_t first_row;
  int64_t num_rows;
};

// One row's query, and the running state of its online softmax. T is the cache's type.
template <class T>
struct alignas(64) QueryState {
  LeftOperand<T> query[kMaxHeadSize];
  float accumulator[kMaxHeadSize];  // The sum of weight * value.
  Vec weight_sum;                   // The sum of the weights, as a partial sum in each lane.
  float max_score;                  // The highest score so far, which has weight 1.
  int64_t key_begin;                // The query sees the positions in [key_begin, key_end).
  int64_t key_end;
  int64_t sequence;
};

// Computes the attention of a tile of `Rows` queries over one partition of keys. Here a `key` is an
// index within the partition.
template <class T, int Rows>
struct PartitionTile {
  static constexpr int kVectors = max_tile_vectors(Rows, kMaxTileVectors);
  // A register tile covers a strip of this many keys, or of this many elements of the head.
  static constexpr int kStrip = kVectors * kLanes;

  const KvCache<T> cache;
  const T* const* pages;   // The partition's pages, and those of one more strip for prefetching.
  QueryState<T>* queries;  // [Rows]
  const int64_t num_keys;  // The last query sees this many keys, and no query sees more.
  alignas(64) float scores[Rows][kPartitionKeys];
  alignas(64) LeftOperand<T> weights[Rows][kPartitionKeys];
  float rescale[Rows];  // The factor that brings earlier partitions' sums to the new max_score.

  PartitionTile(KvCache<T> cache, const T* const* pages, QueryState<T>* queries, int64_t num_keys)
      : cache(cache), pages(pages), queries(queries), num_keys(num_keys) {}

  // For an int8 cache, multiplies `v` by the scales [kLanes] at `scale_offset` in the key's page.
  Vec apply_scales(Vec v, [[maybe_unused]] int64_t key,
                   [[maybe_unused]] int64_t scale_offset) const {
    if constexpr (KvCache<T>::kHasScales) {
      return v * read<Vec>(pages[key / kPageTokens] + scale_offset);
    } else {
      return v;
    }
  }

  // Computes scores = queries @ keys.T. With `should_prefetch`, it also prefetches each strip's
  // values and the next strip's keys.
  void compute_scores(bool should_prefetch) {
    for (int64_t first_key = 0; first_key < num_keys; first_key += kStrip) {
      const T* keys[kVectors];
      const T* next_keys[kVectors];
      unroll<kVectors>([&](int v) {
        auto key_address = [&](int64_t key) {
          return pages[key / kPageTokens] + cache.key_offset(key % kPageTokens, 0);
        };
        keys[v] = key_address(first_key + v * kLanes);
        next_keys[v] = key_address(first_key + kStrip + v * kLanes);
      });
      Tile<T, Rows, kVectors> tile;
      for (int64_t dim = 0; dim < cache.padded_head_size; dim += kTermsPerLane<T>) {
        if (should_prefetch)
          unroll<kVectors>([&](int v) {
            // A vector that does not start a page shares its cache line with the vector before it.
            if (v * kLanes % kPageTokens != 0) return;
            prefetch(keys[v] + (cache.padded_head_size + dim) * kPageTokens);
            prefetch(next_keys[v] + dim * kPageTokens);
          });
        tile.accumulate([&](int row) { return queries[row].query + dim; },
                        [&](int v) { return keys[v] + dim * kPageTokens; });
      }
      tile.for_each_sum([&](int row, int v, Vec sum) {
        const int64_t key = first_key + v * kLanes;
        store(scores[row] + key, apply_scales(sum, key, cache.key_scale_offset(key % kPageTokens)));
      });
    }
  }

  // Masks the scores, turns them into weights, and updates each query's max_score and weight_sum.
  // `start` is the position of the partition's first key.
  void update_softmax(int64_t start, float softmax_scale) {
    const int64_t padded_keys = round_up(num_keys, kLanes);
    float new_max[Rows];
    for (int row = 0; row < Rows; ++row) {
      const int32_t begin = queries[row].key_begin - start;
      const int32_t end = queries[row].key_end - start;
      Vec lane_max = splat(queries[row].max_score);
      for (int64_t key = 0; key < padded_keys; key += kLanes) {
        Vec score = load(scores[row] + key);
        if (key < begin || key + kLanes > end) {
          Ints lane_keys = lane_indices() + int32_t(key);
          score = ((lane_keys >= begin) & (lane_keys < end)) ? score : splat(-kInfinity);
          store(scores[row] + key, score);
        }
        lane_max = maximum(lane_max, score);
      }
      new_max[row] = reduce_max(lane_max);
    }
    for (int row = 0; row < Rows; ++row) {
      QueryState<T>& state = queries[row];
      rescale[row] = fast_exp2(splat((state.max_score - new_max[row]) * softmax_scale))[0];
      Vec weight_sum = state.weight_sum * rescale[row];
      for (int64_t key = 0; key < padded_keys; key += kLanes) {
        Vec weight = fast_exp2((load(scores[row] + key) - new_max[row]) * softmax_scale);
        // An int8 value's scale is folded into its weight.
        store(weights[row] + key,
              apply_scales(weight, key, cache.value_scale_offset(key % kPageTokens)));
        weight_sum += weight;
      }
      state.weight_sum = weight_sum;
      state.max_score = new_max[row];
    }
  }

  // Computes accumulator = accumulator * rescale + weights @ values, for Vectors * kLanes elements
  // of the head from `first_dim` on.
  template <int Vectors>
  void accumulate_values(int64_t first_dim) {
    Tile<T, Rows, Vectors> tile;
    int64_t key = 0;
    while (key < num_keys) {
      const T* values = pages[key / kPageTokens] + cache.value_offset(0, first_dim);
      const int64_t page_end = std::min(num_keys, key + kPageTokens);
      for (; key < page_end; key += kTermsPerLane<T>) {
        tile.accumulate([&](int row) { return weights[row] + key; },
                        [&](int v) { return values + v * kLanes * kTermsPerLane<T>; });
        values += cache.padded_head_size * kTermsPerLane<T>;
      }
    }
    tile.for_each_sum([&](int row, int v, Vec sum) {
      float* accumulator = queries[row].accumulator + first_dim + v * kLanes;
      store(accumulator, multiply_add(load(accumulator), splat(rescale[row]), sum));
    });
  }

  [[gnu::flatten, gnu::noinline]] void attend(int64_t start, float softmax_scale,
                                              bool should_prefetch) {
    compute_scores(should_prefetch);
    update_softmax(start, softmax_scale);
    int64_t dim = 0;
    for (; dim + kStrip <= cache.padded_head_size; dim += kStrip) accumulate_values<kVectors>(dim);
    for (; dim < cache.padded_head_size; dim += kLanes) accumulate_values<1>(dim);
  }
};

// Returns a sequence's block ids [table_width].
const int32_t* block_table(const AttentionArguments& args, int64_t sequence) {
  return args.block_tables + args.table_rows[sequence] * args.table_width;
}

// Whether two sequences can read the partition at position `start` together. They can if all their
// queries come after it, and they have it in the same blocks.
bool share_partition(const AttentionArguments& args, int64_t sequence, int64_t other,
                     int64_t start) {
  const int32_t first_query_position = std::min(args.positions[args.query_starts[sequence]],
                                                args.positions[args.query_starts[other]]);
  if (first_query_position < start + kPartitionKeys) return false;
  const int64_t first_block = start / args.block_size;
  const int64_t end_block = ceil_div(start + kPartitionKeys, args.block_size);
  return std::equal(block_table(args, sequence) + first_block,
                    block_table(args, sequence) + end_block,
                    block_table(args, other) + first_block);
}

// Updates `queries` [num_rows] with the partition at position `start`, which they must all have in
// the same blocks.
template <class T>
void attend_partition(const AttentionArguments& args, int64_t kv_head, int64_t start,
                      QueryState<T>* queries, int64_t num_rows) {
  const KvCache<T> cache(args.cache, args.num_kv_heads, args.head_size);
  const QueryState<T>& last = queries[num_rows - 1];
  const int32_t* table = block_table(args, last.sequence);
  const int log2_block_size = __builtin_ctzll(args.block_size);
  // Past the end of the sequence, its last page is repeated. That page is safe to read, and the
  // causal mask hides the repeated keys.
  const T* pages[(kPartitionKeys + kMaxTileVectors * kLanes) / kPageTokens];
  for (size_t i = 0; i < std::size(pages); ++i) {
    int64_t position = std::min<int64_t>(start + i * kPageTokens, last.key_end - 1);
    int64_t slot =
        table[position >> log2_block_size] * args.block_size + (position & (args.block_size - 1));
    pages[i] = cache.page(slot / kPageTokens, kv_head);
  }
  // The factor log2(e) lets the softmax use exp2.
  const float softmax_scale = kLog2E / std::sqrt(float(args.head_size));
  for (int64_t row = 0; row < num_rows; row += kTileRows)
    dispatch_constant<kTileRows>(num_rows - row, [&](auto rows) {
      int64_t num_keys = std::min(kPartitionKeys, queries[row + rows - 1].key_end - start);
      if (num_keys <= 0) return;
      // The first tile reads the partition from memory. The others find it in the CPU's cache.
      PartitionTile<T, decltype(rows)::value>(cache, pages, queries + row, num_keys)
          .attend(start, softmax_scale, /*should_prefetch=*/row == 0);
    });
}

template <class T>
void run_task(const AttentionArguments& args, const AttentionTask& task) {
  const KvCache<T> cache(args.cache, args.num_kv_heads, args.head_size);
  const int64_t group_size = args.num_heads / args.num_kv_heads;
  auto token_of = [&](int64_t row) { return (task.first_row + row) / group_size; };
  auto head_of = [&](int64_t row) {
    return task.kv_head * group_size + (task.first_row + row) % group_size;
  };

  // Load the queries, and find the range of keys that any of them sees.
  QueryState<T> queries[kTaskRows];
  int64_t key_begin = INT64_MAX;
  int64_t key_end = 0;
  int64_t sequence = task.first_sequence;
  for (int64_t row = 0; row < task.num_rows; ++row) {
    QueryState<T>& state = queries[row];
    // The sequence advances by one at the first token of the next sequence.
    sequence += token_of(row) == args.query_starts[sequence + 1];
    state.sequence = sequence;
    const float* query =
        args.qkv +
        (token_of(row) * (args.num_heads + 2 * args.num_kv_heads) + head_of(row)) * args.head_size;
    convert(query, args.head_size, state.query, cache.padded_head_size);
    std::fill_n(state.accumulator, cache.padded_head_size, 0.f);
    state.weight_sum = Vec{};
    state.max_score = -1e30f;  // It is finite, so that a fully masked partition gives no NaN.
    state.key_end = args.positions[token_of(row)] + 1;
    state.key_begin = args.window ? std::max<int64_t>(state.key_end - args.window, 0) : 0;
    key_begin = std::min(key_begin, state.key_begin);
    key_end = std::max(key_end, state.key_end);
  }

  // For each partition, consecutive rows that have it in the same blocks attend to it together.
  for (int64_t start = key_begin / kPartitionKeys * kPartitionKeys; start < key_end;
       start += kPartitionKeys) {
    int64_t first_row = 0;
    for (int64_t row = 1; row <= task.num_rows; ++row) {
      const int64_t previous = queries[row - 1].sequence;
      if (row < task.num_rows) {
        if (queries[row].sequence == previous) continue;
        if (share_partition(args, previous, previous + 1, start)) continue;
      }
      attend_partition(args, task.kv_head, start, queries + first_row, row - first_row);
      first_row = row;
    }
  }

  // Divide by the softmax's denominator.
  for (int64_t row = 0; row < task.num_rows; ++row) {
    float* out = args.out + (token_of(row) * args.num_heads + head_of(row)) * args.head_size;
    const float weight_sum = reduce_sum(queries[row].weight_sum);
    for (int64_t i = 0; i < args.head_size; i += kLanes)
      store(out + i, load(queries[row].accumulator + i) / weight_sum, args.head_size - i);
  }
}

}  // namespace

void attention(ThreadPool& pool, const AttentionArguments& args) {
  const int64_t group_size = args.num_heads / args.num_kv_heads;
  const int64_t num_tokens = args.query_starts[args.num_sequences];
  AttentionTask* tasks = pool.scratch.reserve<AttentionTask>(
      num_tokens * args.num_heads / kTaskRows + args.num_sequences * args.num_kv_heads);
  int64_t num_tasks = 0;
  // The sequences in [first, next) get their tasks together. Usually that is one sequence.
  int64_t first = 0;
  for (int64_t next = 1; next <= args.num_sequences; ++next) {
    const int64_t begin_row = args.query_starts[first] * group_size;
    const int64_t end_row = args.query_starts[next] * group_size;
    // Decoding sequences with a common prefix share a task, so that they fill its tiles together
    // and read the prefix's keys only once.
    if (next < args.num_sequences) {
      const bool next_fits =
          args.query_starts[next + 1] * group_size - begin_row <= kMaxSharedPrefixRows;
      if (next_fits && args.window == 0 && share_partition(args, first, next, 0)) continue;
    }
    for (int64_t kv_head = 0; kv_head < args.num_kv_heads; ++kv_head)
      for (int64_t row = begin_row; row < end_row; row += kTaskRows)
        tasks[num_tasks++] = {first, kv_head, row, std::min(kTaskRows, end_row - row)};
    first = next;
  }
  dispatch_dtype(args.cache_dtype, [&](auto zero) {
    pool.parallel_for(num_tasks, [&](int64_t i) { run_task<decltype(zero)>(args, tasks[i]); });
  });
}
