// Causal attention over the paged cache, read in place, with an online softmax.
//
// Prefill and decode are one computation. Keys are taken in spans that start at fixed positions,
// and a masked key adds an exact zero, so a query's result does not depend on its neighbours.
#include "kernel.h"

struct AttentionArguments {
  void* cache;
  Format format;
  int64_t heads, kv_heads, head_size;
  const float* qkv;  // [tokens, heads + 2 * kv_heads, head_size]
  int64_t sequences;
  const int32_t* positions;     // [tokens]
  const int32_t* query_starts;  // [sequences + 1]
  const int32_t* table_rows;    // [sequences]
  const int32_t* block_tables;  // [any, table_width]
  int64_t table_width, block_size;
  int64_t window;  // 0 for none
  float* out;  // [tokens, heads, head_size]
};

namespace {

constexpr int64_t kSpan = 256;     // keys between two rescalings of the softmax
constexpr int64_t kTaskRows = 48;  // queries that share one pass over the cache
constexpr int kTileRows = 6;
constexpr int64_t kSharedRows = 2 * kTileRows;  // more would leave too few tasks for many cores
constexpr int kMostVectors = 4;

// Neighbouring queries that read one KV head, from `sequence` on. A row is a (token, query head)
// pair, counted over the whole batch.
struct Task { int64_t sequence, kv_head, first_row, rows; };

template <class T>
struct alignas(64) Query {
  Operand<T> elements[kMaxHeadSize];
  float weighted[kMaxHeadSize];  // the sum of weight * value
  Vec total;                     // the sum of weights, lane by lane
  float peak;                    // the score that has weight 1
  int64_t begin, end;            // the keys that it may see
  int64_t sequence;
};

// One span of keys, for one tile of queries.
template <class T, int Rows>
struct Span {
  static constexpr int kVectors = widest_tile(Rows, kMostVectors), kStrip = kVectors * kLanes;

  const Cache<T> cache;
  const T* const* pages;
  Query<T>* queries;
  const int64_t keys;  // that the last query sees
  alignas(64) float scores[Rows][kSpan];
  alignas(64) Operand<T> weights[Rows][kSpan];
  float decay[Rows];

  Span(Cache<T> cache, const T* const* pages, Query<T>* queries, int64_t keys)
      : cache(cache), pages(pages), queries(queries), keys(keys) {}

  Vec scaled(Vec v, [[maybe_unused]] int64_t key, [[maybe_unused]] int64_t scales) const {
    if constexpr (Cache<T>::kHasScales) return v * read<Vec>(pages[key / kPage] + scales);
    else return v;
  }

  // A cold span comes from memory: prefetch these keys' values, and the keys that come next.
  void score(bool cold) {
    for (int64_t first = 0; first < keys; first += kStrip) {
      const T *strip[kVectors], *next[kVectors];
      unroll<kVectors>([&](int v) {
        auto at = [&](int64_t key) { return pages[key / kPage] + cache.key(key % kPage, 0); };
        strip[v] = at(first + v * kLanes);
        next[v] = at(first + kStrip + v * kLanes);
      });
      Tile<T, Rows, kVectors> tile;
      for (int64_t i = 0; i < cache.width; i += kDepth<T>) {
        if (cold)
          unroll<kVectors>([&](int v) {
            if (v * kLanes % kPage) return;  // it shares its cache line with the one before
            prefetch(strip[v] + (cache.width + i) * kPage);
            prefetch(next[v] + i * kPage);
          });
        tile.accumulate([&](int row) { return queries[row].elements + i; },
                        [&](int v) { return strip[v] + i * kPage; });
      }
      tile.each([&](int row, int v, Vec sum) {
        const int64_t key = first + v * kLanes;
        store(scores[row] + key, scaled(sum, key, cache.key_scale(key % kPage)));
      });
    }
  }

  void weigh(int64_t start, float scale) {
    const int64_t padded = round_up(keys, kLanes);
    float peaks[Rows];
    for (int row = 0; row < Rows; ++row) {
      const int32_t begin = queries[row].begin - start, end = queries[row].end - start;
      Vec highest = splat(queries[row].peak);
      for (int64_t key = 0; key < padded; key += kLanes) {
        Vec score = load(scores[row] + key);
        if (key < begin || key + kLanes > end) {
          Ints lanes = lane_indices() + int32_t(key);
          score = ((lanes >= begin) & (lanes < end)) ? score : splat(-kInfinity);
          store(scores[row] + key, score);
        }
        highest = maximum(highest, score);
      }
      peaks[row] = max_of(highest);
    }
    for (int row = 0; row < Rows; ++row) {
      Query<T>& query = queries[row];
      decay[row] = power_of_two(splat((query.peak - peaks[row]) * scale))[0];
      Vec total = query.total * decay[row];
      for (int64_t key = 0; key < padded; key += kLanes) {
        Vec weight = power_of_two((load(scores[row] + key) - peaks[row]) * scale);
        store(weights[row] + key, scaled(weight, key, cache.value_scale(key % kPage)));
        total += weight;
      }
      query.total = total;
      query.peak = peaks[row];
    }
  }

  template <int Vectors>
  void mix(int64_t first) {
    Tile<T, Rows, Vectors> tile;
    for (int64_t key = 0; key < keys;) {
      const T* values = pages[key / kPage] + cache.value(0, first);
      for (int64_t end = std::min(keys, key + kPage); key < end; key += kDepth<T>) {
        tile.accumulate([&](int row) { return weights[row] + key; },
                        [&](int v) { return values + v * kLanes * kDepth<T>; });
        values += cache.width * kDepth<T>;
      }
    }
    tile.each([&](int row, int v, Vec sum) {
      float* weighted = queries[row].weighted + first + v * kLanes;
      store(weighted, multiply_add(load(weighted), splat(decay[row]), sum));
    });
  }

  [[gnu::flatten, gnu::noinline]] void attend(int64_t start, float scale, bool cold) {
    score(cold);
    weigh(start, scale);
    int64_t i = 0;
    for (; i + kStrip <= cache.width; i += kStrip) mix<kVectors>(i);
    for (; i < cache.width; i += kLanes) mix<1>(i);
  }
};

const int32_t* block_table(const AttentionArguments& a, int64_t sequence) {
  return a.block_tables + a.table_rows[sequence] * a.table_width;
}

// Whether both sequences' queries come after the span at `start`, and have it in the same blocks.
bool share_span(const AttentionArguments& a, int64_t one, int64_t other, int64_t start) {
  if (std::min(a.positions[a.query_starts[one]], a.positions[a.query_starts[other]]) < start + kSpan)
    return false;
  const int64_t first = start / a.block_size, end = ceil_div(start + kSpan, a.block_size);
  return std::equal(block_table(a, one) + first, block_table(a, one) + end, block_table(a, other) + first);
}

// For queries that find this span in the same blocks.
template <class T>
void attend_span(const AttentionArguments& a, int64_t kv_head, int64_t start, Query<T>* queries,
                 int64_t count) {
  const Cache<T> cache(a.cache, a.kv_heads, a.head_size);
  const Query<T>& last = queries[count - 1];
  const int32_t* table = block_table(a, last.sequence);
  const int block_bits = __builtin_ctzll(a.block_size);
  // Past the sequence's end the last page repeats: it is safe to read, and masked.
  const T* pages[(kSpan + kMostVectors * kLanes) / kPage];
  for (size_t i = 0; i < std::size(pages); ++i) {
    int64_t position = std::min<int64_t>(start + i * kPage, last.end - 1);
    int64_t slot = table[position >> block_bits] * a.block_size + (position & (a.block_size - 1));
    pages[i] = cache.page(slot / kPage, kv_head);
  }
  const float scale = kLog2E / std::sqrt(float(a.head_size));
  for (int64_t row = 0; row < count; row += kTileRows)
    with_constant<kTileRows>(count - row, [&](auto rows) {
      int64_t keys = std::min(kSpan, queries[row + rows - 1].end - start);
      if (keys <= 0) return;
      Span<T, decltype(rows)::value>(cache, pages, queries + row, keys).attend(start, scale, !row);
    });
}

template <class T>
void run_task(const AttentionArguments& a, const Task& task) {
  const Cache<T> cache(a.cache, a.kv_heads, a.head_size);
  const int64_t group = a.heads / a.kv_heads;
  auto token = [&](int64_t row) { return (task.first_row + row) / group; };
  auto head = [&](int64_t row) { return task.kv_head * group + (task.first_row + row) % group; };

  Query<T> queries[kTaskRows];
  int64_t begin = INT64_MAX, end = 0;
  for (int64_t row = 0, sequence = task.sequence; row < task.rows; ++row) {
    Query<T>& query = queries[row];
    query.sequence = sequence += token(row) == a.query_starts[sequence + 1];
    const float* from = a.qkv + (token(row) * (a.heads + 2 * a.kv_heads) + head(row)) * a.head_size;
    convert(from, a.head_size, query.elements, cache.width);
    std::fill_n(query.weighted, cache.width, 0.f);
    query.total = Vec{};
    query.peak = -1e30f;  // finite, so that a fully masked span gives no NaN
    query.end = a.positions[token(row)] + 1;
    query.begin = a.window ? std::max<int64_t>(query.end - a.window, 0) : 0;
    begin = std::min(begin, query.begin), end = std::max(end, query.end);
  }

  for (int64_t start = begin / kSpan * kSpan; start < end; start += kSpan)
    for (int64_t first = 0, row = 1; row <= task.rows; ++row) {
      const int64_t one = queries[row - 1].sequence;
      if (row < task.rows && (queries[row].sequence == one || share_span(a, one, one + 1, start))) continue;
      attend_span(a, task.kv_head, start, queries + first, row - first);
      first = row;
    }

  for (int64_t row = 0; row < task.rows; ++row) {
    float* out = a.out + (token(row) * a.heads + head(row)) * a.head_size;
    const float total = sum_of(queries[row].total);
    for (int64_t i = 0; i < a.head_size; i += kLanes)
      store(out + i, load(queries[row].weighted + i) / total, a.head_size - i);
  }
}

}  // namespace

void attention(Pool& pool, const AttentionArguments& a) {
  const int64_t group = a.heads / a.kv_heads, tokens = a.query_starts[a.sequences];
  Task* tasks = pool.scratch.hold<Task>(tokens * a.heads / kTaskRows + a.sequences * a.kv_heads);
  int64_t count = 0;
  for (int64_t first = 0, next = 1; next <= a.sequences; ++next) {
    const int64_t begin = a.query_starts[first] * group, end = a.query_starts[next] * group;
    // Decoding sequences with one prefix fill tiles together, and read its keys once.
    if (next < a.sequences && a.query_starts[next + 1] * group - begin <= kSharedRows &&
        !a.window && share_span(a, first, next, 0))
      continue;
    for (int64_t kv_head = 0; kv_head < a.kv_heads; ++kv_head)
      for (int64_t row = begin; row < end; row += kTaskRows)
        tasks[count++] = {first, kv_head, row, std::min(kTaskRows, end - row)};
    first = next;
  }
  with_any_format(a.format, [&](auto zero) {
    pool.for_each(count, [&](int64_t i) { run_task<decltype(zero)>(a, tasks[i]); });
  });
}
