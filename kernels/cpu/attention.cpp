// Attention over the paged KV cache, which it reads in place. This file divides the work into
// tasks, and attention_tile.h has the arithmetic.
//
// A row is a (token, query head) pair. For one KV head, the rows of a batch are numbered
// token * queries_per_kv + the query head's index among those. A QueryGroup is consecutive rows of
// one KV head, so grouped-query heads share their reads of the cache.
//
// Usually a group is one task, which goes through the segments of keys in order. A group that is
// too large a share of the work, as in one long chat, is split: each segment is a task that saves a
// partial result, and a second job merges those in the same order.
#include "attention_tile.h"

// The arguments of `attention`. They mirror AttentionParams (layer_types.py) and Batch (batch.py).
struct AttentionArguments {
  LayerCache layer;
  Scoring scoring;
  int64_t causal;
  int64_t window;
  const float* sinks;  // [num_heads], or null
  const float* qkv;    // [tokens, qkv_width]
  int64_t num_sequences;
  const int32_t* positions;     // [tokens]
  const int32_t* query_starts;  // [num_sequences + 1]
  const int32_t* seq_lens;      // [num_sequences]
  const int32_t* table_rows;    // [num_sequences]
  const int32_t* block_tables;  // [max sequences, table_width]
  int64_t table_width;
  float* out;  // [tokens, num_heads, head_size]
  FIELDS(layer, scoring, causal, window, sinks, qkv, num_sequences, positions, query_starts,
         seq_lens, table_rows, block_tables, table_width, out)

  int64_t queries_per_kv() const { return layer.num_heads / layer.num_kv_heads; }
  int64_t padded_head_size() const { return round_up(layer.head_size, kHeadPadding); }

  // A token sees the positions in [key_begin, key_end).
  int64_t key_begin(int64_t token) const {
    return window ? std::max<int64_t>(positions[token] + 1 - window, 0) : 0;
  }

  int64_t key_end(int64_t token, int64_t sequence) const {
    if (causal) return positions[token] + 1;
    if (window) return std::min<int64_t>(positions[token] + window, seq_lens[sequence]);
    return seq_lens[sequence];
  }

  // Returns a sequence's block ids [table_width].
  const int32_t* block_table(int64_t sequence) const {
    return block_tables + table_rows[sequence] * table_width;
  }
};

namespace {

constexpr int64_t kGroupRows = 48;  // This many rows share one pass over the cache.
// Sequences with a common prefix share a group up to this many rows.
constexpr int64_t kMaxSharedPrefixRows = 2 * kTileRows;
constexpr int64_t kMinSplitSegments = 3;        // Fewer would not pay for the second job.
constexpr int64_t kMaxPartialBytes = 64 << 20;  // Groups that do not fit in this are not split.

// Consecutive rows of one KV head. They may belong to several sequences with a common prefix.
struct QueryGroup {
  int64_t first_sequence;
  int64_t kv_head;
  int64_t first_row;
  int64_t num_rows;
  int64_t first_segment;  // No row sees a key outside these segments.
  int64_t num_segments;
  // A split group's partial results, as [rows, segments] from this index on. Otherwise it is -1.
  int64_t first_partial = -1;

  // A pass over the keys costs at least as much as a full tile, because it waits for memory.
  int64_t cost() const { return num_segments * std::max<int64_t>(num_rows, kTileRows); }

  int64_t token(const AttentionArguments& args, int64_t row) const {
    return (first_row + row) / args.queries_per_kv();
  }

  int64_t head(const AttentionArguments& args, int64_t row) const {
    return kv_head * args.queries_per_kv() + (first_row + row) % args.queries_per_kv();
  }

  const float* query(const AttentionArguments& args, int64_t row) const {
    const LayerCache& layer = args.layer;
    return args.qkv + token(args, row) * layer.qkv_width + head(args, row) * layer.head_size;
  }

  float* result(const AttentionArguments& args, int64_t row) const {
    const LayerCache& layer = args.layer;
    return args.out + (token(args, row) * layer.num_heads + head(args, row)) * layer.head_size;
  }
};

// The partial results of the split groups: one for each row and each segment.
struct Partials {
  Softmax* softmaxes;   // [partials]
  float* accumulators;  // [partials, padded head size]
};

// Whether two sequences can read the segment at position `start` together. They can if all their
// queries come after it, and they have it in the same blocks.
bool share_segment(const AttentionArguments& args, int64_t sequence, int64_t other, int64_t start) {
  const int32_t first_query_position = std::min(args.positions[args.query_starts[sequence]],
                                                args.positions[args.query_starts[other]]);
  if (first_query_position < start + kSegmentKeys) return false;
  const int64_t first_block = start / args.layer.block_size;
  const int64_t end_block = ceil_div(start + kSegmentKeys, args.layer.block_size);
  return std::equal(args.block_table(sequence) + first_block,
                    args.block_table(sequence) + end_block, args.block_table(other) + first_block);
}

// Starts the state of each of the group's rows, with no keys seen yet.
template <class T>
void load_queries(const AttentionArguments& args, const QueryGroup& group, QueryState<T>* queries) {
  const LayerCache& layer = args.layer;
  // A group's rows are short runs in `qkv` and in `out`, which no hardware prefetcher follows.
  for (int64_t row = 0; row < group.num_rows; ++row) {
    for (int64_t i = 0; i < layer.head_size; i += kCacheLineBytes / sizeof(float)) {
      prefetch(group.query(args, row) + i);
      if (group.first_partial < 0) prefetch(group.result(args, row) + i);
    }
  }
  int64_t sequence = group.first_sequence;
  for (int64_t row = 0; row < group.num_rows; ++row) {
    const int64_t token = group.token(args, row);
    if (token == args.query_starts[sequence + 1]) ++sequence;
    QueryState<T>& state = queries[row];
    state.softmax = kNoKeys;
    state.sequence = sequence;
    state.head = group.head(args, row);
    state.position = args.positions[token];
    state.key_begin = args.key_begin(token);
    state.key_end = args.key_end(token, sequence);
    convert(group.query(args, row), layer.head_size, state.query, args.padded_head_size());
    std::fill_n(state.accumulator, args.padded_head_size(), 0.f);
  }
}

// Adds the segment at position `start` to `queries` [num_rows], which have it in the same blocks.
template <class T>
void attend_pages(const AttentionArguments& args, int64_t kv_head, int64_t start,
                  QueryState<T>* queries, int64_t num_rows) {
  const KvCache<T> cache(args.layer);
  const QueryState<T>& last = queries[num_rows - 1];
  const int32_t* table = args.block_table(last.sequence);
  const int64_t block_size = args.layer.block_size;
  const int log2_block_size = __builtin_ctzll(block_size);
  // Before the window and past the end of the sequence, the nearest page in range is repeated. That
  // page is safe to read, and the mask hides the repeated keys.
  const T* pages[2 * kSegmentKeys / kPageTokens];
  for (size_t i = 0; i < std::size(pages); ++i) {
    const int64_t position =
        std::clamp<int64_t>(start + i * kPageTokens, queries[0].key_begin, last.key_end - 1);
    pages[i] = cache.page(table[position >> log2_block_size], position & (block_size - 1), kv_head);
  }
  for (int64_t row = 0; row < num_rows; row += kTileRows)
    dispatch_constant<kTileRows>(num_rows - row, [&](auto rows) {
      const int64_t num_hidden = std::max<int64_t>(queries[row].key_begin - start, 0);
      const int64_t first_key = num_hidden / kPageTokens * kPageTokens;
      const int64_t num_keys = std::min(kSegmentKeys, queries[row + rows - 1].key_end - start);
      if (num_keys <= first_key) return;
      const Segment<T> segment{cache, pages, start, first_key, num_keys};
      const bool is_last_tile = row + rows == num_rows;
      attend<T, decltype(rows)::value>(segment, args.scoring, row == 0, is_last_tile,
                                       queries + row);
    });
}

// Adds a segment to all the group's `queries`. Consecutive rows that have it in the same blocks
// attend to it together.
template <class T>
void attend_segment(const AttentionArguments& args, const QueryGroup& group, int64_t segment,
                    QueryState<T>* queries) {
  const int64_t start = segment * kSegmentKeys;
  int64_t first_row = 0;
  for (int64_t row = 1; row <= group.num_rows; ++row) {
    const int64_t previous = queries[row - 1].sequence;
    if (row < group.num_rows) {
      if (queries[row].sequence == previous) continue;
      if (share_segment(args, previous, previous + 1, start)) continue;
    }
    attend_pages(args, group.kv_head, start, queries + first_row, row - first_row);
    first_row = row;
  }
}

// Divides a row's accumulator by the softmax's denominator, and writes the result.
void write_row(const AttentionArguments& args, const QueryGroup& group, int64_t row,
               const Softmax& softmax, const float* accumulator) {
  const int64_t head = group.head(args, row);
  const int64_t head_size = args.layer.head_size;
  float weight_sum = reduce_sum(softmax.weight_sum);
  if (args.sinks) weight_sum += fast_exp2(splat(args.sinks[head] * kLog2E - softmax.max_score))[0];
  float* out = group.result(args, row);
  for (int64_t i = 0; i < head_size; i += kLanes)
    store(out + i, load(accumulator + i) / weight_sum, head_size - i);
}

// The task of a group that is not split.
template <class T>
void attend_all_segments(const AttentionArguments& args, const QueryGroup& group) {
  QueryState<T> queries[kGroupRows];
  load_queries(args, group, queries);
  for (int64_t i = 0; i < group.num_segments; ++i)
    attend_segment(args, group, group.first_segment + i, queries);
  for (int64_t row = 0; row < group.num_rows; ++row)
    write_row(args, group, row, queries[row].softmax, queries[row].accumulator);
}

// The task of a split group's segment `i`. Merging a segment into no keys leaves its bits alone.
template <class T>
void attend_one_segment(const AttentionArguments& args, const QueryGroup& group, int64_t i,
                        const Partials& partials) {
  const int64_t size = args.padded_head_size();
  QueryState<T> queries[kGroupRows];
  load_queries(args, group, queries);
  attend_segment(args, group, group.first_segment + i, queries);
  for (int64_t row = 0; row < group.num_rows; ++row) {
    const int64_t partial = group.first_partial + row * group.num_segments + i;
    partials.softmaxes[partial] = queries[row].softmax;
    std::copy_n(queries[row].accumulator, size, partials.accumulators + partial * size);
  }
}

// The task of a split group's row, in the second job.
void merge_segments(const AttentionArguments& args, const QueryGroup& group, int64_t row,
                    const Partials& partials) {
  const int64_t size = args.padded_head_size();
  Softmax softmax = kNoKeys;
  float accumulator[kMaxHeadSize];
  std::fill_n(accumulator, size, 0.f);
  const int64_t first = group.first_partial + row * group.num_segments;
  for (int64_t partial = first; partial < first + group.num_segments; ++partial) {
    const Merge merge = merge_softmax(softmax, partials.softmaxes[partial]);
    const float* later = partials.accumulators + partial * size;
    for (int64_t i = 0; i < size; i += kLanes)
      store(accumulator + i, merge(load(accumulator + i), load(later + i)));
  }
  write_row(args, group, row, softmax, accumulator);
}

// Divides the batch's rows into `groups`, and returns their number.
int64_t make_groups(const AttentionArguments& args, QueryGroup* groups) {
  int64_t num_groups = 0;
  // The sequences in [first, next) are grouped together. Usually that is one sequence.
  int64_t first = 0;
  for (int64_t next = 1; next <= args.num_sequences; ++next) {
    const int64_t begin_row = args.query_starts[first] * args.queries_per_kv();
    const int64_t end_row = args.query_starts[next] * args.queries_per_kv();
    // Decoding sequences with a common prefix share a group, so that they fill its tiles together
    // and read the prefix's keys only once.
    if (next < args.num_sequences) {
      const bool next_fits =
          args.query_starts[next + 1] * args.queries_per_kv() - begin_row <= kMaxSharedPrefixRows;
      if (next_fits && args.window == 0 && share_segment(args, first, next, 0)) continue;
    }
    for (int64_t kv_head = 0; kv_head < args.layer.num_kv_heads; ++kv_head) {
      for (int64_t row = begin_row; row < end_row; row += kGroupRows) {
        QueryGroup group{first, kv_head, row, std::min(kGroupRows, end_row - row), 0, 0};
        const int64_t last_token = group.token(args, group.num_rows - 1);
        int64_t key_end = args.key_end(last_token, next - 1);
        for (int64_t sequence = first; sequence < next - 1; ++sequence)
          key_end = std::max<int64_t>(key_end, args.seq_lens[sequence]);
        group.first_segment = args.key_begin(group.token(args, 0)) / kSegmentKeys;
        group.num_segments = ceil_div(key_end, kSegmentKeys) - group.first_segment;
        groups[num_groups++] = group;
      }
    }
    first = next;
  }
  return num_groups;
}

// Splits the groups that have more than a task's share of the work. Returns the number of partials.
int64_t split_groups(const AttentionArguments& args, int64_t min_tasks, QueryGroup* groups,
                     int64_t num_groups) {
  const int64_t partial_bytes = sizeof(Softmax) + args.padded_head_size() * sizeof(float);
  int64_t total_cost = 0;
  for (int64_t i = 0; i < num_groups; ++i) total_cost += groups[i].cost();
  int64_t num_partials = 0;
  for (QueryGroup* group = groups; group < groups + num_groups; ++group) {
    const int64_t end_partial = num_partials + group->num_rows * group->num_segments;
    const bool is_large =
        group->num_segments >= kMinSplitSegments && group->cost() * min_tasks > total_cost;
    if (is_large && end_partial * partial_bytes <= kMaxPartialBytes)
      group->first_partial = std::exchange(num_partials, end_partial);
  }
  return num_partials;
}

// One of a split group's segments or rows, or all of a group that is not split.
struct GroupPart {
  const QueryGroup* group;
  int64_t index;
};

void attention(ThreadPool& pool, const AttentionArguments& args) {
  const int64_t num_rows = args.query_starts[args.num_sequences] * args.layer.num_heads;
  auto* groups = pool.scratch.allocate<QueryGroup>(num_rows / kGroupRows +
                                                   args.num_sequences * args.layer.num_kv_heads);
  const int64_t num_groups = make_groups(args, groups);
  const int64_t num_partials = split_groups(args, pool.min_tasks(), groups, num_groups);
  const Partials partials{pool.scratch.allocate<Softmax>(num_partials),
                          pool.scratch.allocate<float>(num_partials * args.padded_head_size())};

  auto* tasks = pool.scratch.allocate<GroupPart>(num_groups + num_partials);
  auto* merges = pool.scratch.allocate<GroupPart>(num_partials);
  int64_t num_tasks = 0;
  int64_t num_merges = 0;
  for (const QueryGroup* group = groups; group < groups + num_groups; ++group) {
    if (group->first_partial < 0) {
      tasks[num_tasks++] = {group, 0};
      continue;
    }
    for (int64_t i = 0; i < group->num_segments; ++i) tasks[num_tasks++] = {group, i};
    for (int64_t row = 0; row < group->num_rows; ++row) merges[num_merges++] = {group, row};
  }

  dispatch_dtype(args.layer.cache_dtype, [&](auto zero) {
    using T = decltype(zero);
    pool.parallel_for(num_tasks, [&](int64_t task) {
      const auto [group, segment] = tasks[task];
      if (group->first_partial < 0) return attend_all_segments<T>(args, *group);
      attend_one_segment<T>(args, *group, segment, partials);
    });
  });
  pool.parallel_for(num_merges, [&](int64_t task) {
    merge_segments(args, *merges[task].group, merges[task].index, partials);
  });
}

}  // namespace

EXPORT_KERNEL(attention)
