// Attention in which each token sees all of its sequence. It reads `qkv` in place, with no cache.
//
// Each lane of a vector is a query, so scores and results are held transposed. The keys and the
// values are then the broadcast operands, which need no packing, and the softmax never reduces
// across lanes. A query's arithmetic is its own lane's, so it has the same bits in any batch.
#include "kv_cache.h"

// The arguments of `encoder_attention`.
struct EncoderAttentionArguments {
  const float* qkv;  // [tokens, 3, num_heads, head_size]
  int64_t num_heads;
  int64_t head_size;
  double scale;
  const float* position_bias;  // [num_heads, 2 * bias_reach + 1], or null
  int64_t bias_reach;
  const int32_t* query_starts;  // [num_sequences + 1]
  int64_t num_sequences;
  float* out;  // [tokens, num_heads, head_size]
  FIELDS(qkv, num_heads, head_size, scale, position_bias, bias_reach, query_starts, num_sequences,
         out)

  int64_t out_width() const { return num_heads * head_size; }
  int64_t qkv_width() const { return 3 * out_width(); }
};

namespace {

constexpr int kMaxVectors = 3;                  // A task has up to this many vectors of queries.
constexpr int kTileRows = Isa::kRegisters / 4;  // The sums take three quarters of the registers.
constexpr int64_t kSegmentKeys = 64;            // The scores of this many keys stay in L1.

// One task: some consecutive queries of one head of one sequence.
struct QueryBlock {
  int64_t first_token;  // The sequence's first token in the batch.
  int64_t length;       // The sequence's length.
  int64_t head;
  int64_t first_query;  // A position in the sequence.
  int64_t num_queries;
};

// The three parts of a row of `qkv`.
enum Part { kQuery, kKey, kValue };

// Multiplies some keys or values by `right` [num_terms, Vectors]. Each token's head is `stride`
// floats after the one before. `sums` is [Rows, Vectors].
//
// With keys, `left` is [Rows, num_terms], and sums = left @ right.
// With values, `left` is [num_terms, Rows], and sums += left.T @ right.
template <Part Operand, int Rows, int Vectors>
[[gnu::flatten, gnu::noinline]] void multiply_tile(const float* left, int64_t stride,
                                                   const Vec (*right)[Vectors], int64_t num_terms,
                                                   Vec (*sums)[Vectors]) {
  Tile<float, Rows, Vectors> tile;
  if constexpr (Operand == kValue) {
    unroll<Rows>(
        [&](int row) { unroll<Vectors>([&](int v) { tile.sums[row][v] = sums[row][v]; }); });
  }
  const auto* const end = right + num_terms;
  do {
    tile.accumulate([&](int row) { return left + row * (Operand == kKey ? stride : 1); },
                    [&](int v) { return reinterpret_cast<const float*>(*right + v); });
    left += Operand == kKey ? 1 : stride;
  } while (++right < end);
  tile.for_each_sum([&](int row, int v, Vec sum) { sums[row][v] = sum; });
}

// Does the same for any number of rows.
template <Part Operand, int Vectors>
void multiply(const float* left, int64_t stride, int64_t num_rows, const Vec (*right)[Vectors],
              int64_t num_terms, Vec (*sums)[Vectors]) {
  for (int64_t row = 0; row < num_rows; row += kTileRows) {
    const float* first = left + row * (Operand == kKey ? stride : 1);
    dispatch_constant<kTileRows>(num_rows - row, [&](auto rows) {
      multiply_tile<Operand, decltype(rows)::value>(first, stride, right, num_terms, sums + row);
    });
  }
}

// The attention of a block's queries over the keys so far. Scores are multiplied by log2(e).
template <int Vectors>
class BlockAttention {
 public:
  BlockAttention(const EncoderAttentionArguments& args, const QueryBlock& block)
      : args_(args), block_(block) {
    prefetch_heads(kQuery, block.first_query, block.first_query + block.num_queries);
    prefetch_heads(kKey, 0, kSegmentKeys);
    load_queries();
    std::memset(results_, 0, round_up(args.head_size, kLanes) * sizeof results_[0]);
    unroll<Vectors>([&](int v) { max_scores_[v] = splat(-1e30f); });
  }

  void attend(int64_t first_key, int64_t num_keys) {
    const int64_t stride = args_.qkv_width();
    const int64_t size = args_.head_size;
    const int64_t end_key = first_key + num_keys;
    prefetch_heads(kValue, first_key, end_key);
    multiply<kKey>(head_of(first_key, kKey), stride, num_keys, queries_, size, scores_);
    if (args_.position_bias) add_position_bias(first_key, num_keys);
    prefetch_heads(kKey, end_key, end_key + kSegmentKeys);
    compute_weights(num_keys);
    multiply<kValue>(head_of(first_key, kValue), stride, size, scores_, num_keys, results_);
  }

  [[gnu::flatten]] void write_results() {
    const int64_t size = args_.head_size;
    const int64_t width = args_.out_width();
    for (int v = 0; v < Vectors; ++v) {
      const Vec inverse_sum = 1.f / weight_sums_[v];
      const int64_t num_queries = std::min<int64_t>(kLanes, block_.num_queries - v * kLanes);
      for (int64_t dim = 0; dim < size; dim += kLanes) {
        Vec square[kLanes];
        unroll<kLanes>([&](int i) { square[i] = results_[dim + i][v] * inverse_sum; });
        transpose(square);
        float* out = result_of(block_.first_query + v * kLanes) + dim;
        for (int64_t i = 0; i < num_queries; ++i) store(out + i * width, square[i], size - dim);
      }
    }
  }

 private:
  static constexpr int64_t kMaxQueries = Vectors * kLanes;

  const float* head_of(int64_t position, Part part) const {
    const float* row = args_.qkv + (block_.first_token + position) * args_.qkv_width();
    return row + part * args_.out_width() + block_.head * args_.head_size;
  }

  float* result_of(int64_t position) const {
    float* row = args_.out + (block_.first_token + position) * args_.out_width();
    return row + block_.head * args_.head_size;
  }

  // A head is a short run in each token's row, which no hardware prefetcher follows.
  void prefetch_heads(Part part, int64_t begin, int64_t end) const {
    for (int64_t position = begin; position < std::min(end, block_.length); ++position) {
      for (int64_t i = 0; i < args_.head_size; i += kCacheLineBytes / sizeof(float)) {
        prefetch(head_of(position, part) + i);
        if (part == kQuery) prefetch(result_of(position) + i);
      }
    }
  }

  // The lanes after the last query repeat it.
  [[gnu::flatten]] void load_queries() {
    const int64_t size = args_.head_size;
    const int64_t width = args_.qkv_width();
    const float scale = args_.scale * kLog2E;
    for (int v = 0; v < Vectors; ++v) {
      const float* first = head_of(block_.first_query + v * kLanes, kQuery);
      const int64_t last = block_.num_queries - 1 - v * kLanes;
      for (int64_t dim = 0; dim < size; dim += kLanes) {
        Vec square[kLanes];
        for (int64_t i = 0; i < kLanes; ++i)
          square[i] = load(first + std::min(i, last) * width + dim, size - dim);
        transpose(square);
        unroll<kLanes>([&](int i) { queries_[dim + i][v] = square[i] * scale; });
      }
    }
  }

  // A bias depends only on the key's position minus the query's. So the biases are gathered once,
  // from the last key's down, and each key's vector is a window into them.
  void add_position_bias(int64_t first_key, int64_t num_keys) {
    const int64_t reach = args_.bias_reach;
    const float* table = args_.position_bias + block_.head * (2 * reach + 1) + reach;
    const int64_t highest_offset = first_key + num_keys - 1 - block_.first_query;
    float biases[kSegmentKeys + kMaxQueries];
    for (int64_t i = 0; i < num_keys + kMaxQueries; ++i)
      biases[i] = table[std::clamp(highest_offset - i, -reach, reach)] * kLog2E;
    for (int64_t key = 0; key < num_keys; ++key) {
      const float* window = biases + num_keys - 1 - key;
      unroll<Vectors>([&](int v) { scores_[key][v] += load(window + v * kLanes); });
    }
  }

  // Turns the scores into weights, and rescales the earlier keys' sums to the new maximum.
  [[gnu::flatten, gnu::noinline]] void compute_weights(int64_t num_keys) {
    Vec highest[Vectors];
    Vec sums[Vectors];
    unroll<Vectors>([&](int v) { highest[v] = max_scores_[v]; });
    for (int64_t key = 0; key < num_keys; ++key)
      unroll<Vectors>([&](int v) { highest[v] = maximum(highest[v], scores_[key][v]); });
    unroll<Vectors>([&](int v) {
      const Vec factor = fast_exp2(max_scores_[v] - highest[v]);
      for (int64_t dim = 0; dim < args_.head_size; ++dim) results_[dim][v] *= factor;
      sums[v] = weight_sums_[v] * factor;
      max_scores_[v] = highest[v];
    });
    for (int64_t key = 0; key < num_keys; ++key)
      unroll<Vectors>([&](int v) {
        // A weight this small adds nothing, and a smaller one would make slow subnormal products.
        const Vec weight = exp2_in_range(maximum(splat(-60), scores_[key][v] - highest[v]));
        scores_[key][v] = weight;
        sums[v] += weight;
      });
    unroll<Vectors>([&](int v) { weight_sums_[v] = sums[v]; });
  }

  const EncoderAttentionArguments args_;
  const QueryBlock block_;
  Vec max_scores_[Vectors];
  Vec weight_sums_[Vectors] = {};
  Vec scores_[kSegmentKeys][Vectors];  // A segment's scores, and then its weights.
  Vec queries_[kMaxHeadSize][Vectors];
  Vec results_[kMaxHeadSize][Vectors];  // The sums of weight * value.
};

// Divides each sequence's queries evenly into `blocks`, and returns their number.
int64_t make_blocks(const EncoderAttentionArguments& args, QueryBlock* blocks) {
  int64_t num_blocks = 0;
  for (int64_t sequence = 0; sequence < args.num_sequences; ++sequence) {
    const int64_t first_token = args.query_starts[sequence];
    const int64_t length = args.query_starts[sequence + 1] - first_token;
    const int64_t num_vectors = ceil_div(length, kLanes);
    const int64_t count = ceil_div(num_vectors, kMaxVectors);
    for (int64_t head = 0; head < args.num_heads; ++head) {
      for (int64_t i = 0; i < count; ++i) {
        const int64_t begin = i * num_vectors / count * kLanes;
        const int64_t end = std::min(length, (i + 1) * num_vectors / count * kLanes);
        blocks[num_blocks++] = {first_token, length, head, begin, end - begin};
      }
    }
  }
  return num_blocks;
}

void encoder_attention(ThreadPool& pool, const EncoderAttentionArguments& args) {
  const int64_t num_tokens = args.query_starts[args.num_sequences];
  const int64_t max_head_blocks = num_tokens / (kMaxVectors * kLanes) + args.num_sequences;
  auto* blocks = pool.scratch.allocate<QueryBlock>(max_head_blocks * args.num_heads);
  pool.parallel_for(make_blocks(args, blocks), [&](int64_t task) {
    const QueryBlock& block = blocks[task];
    dispatch_constant<kMaxVectors>(ceil_div(block.num_queries, kLanes), [&](auto vectors) {
      BlockAttention<decltype(vectors)::value> attention(args, block);
      for (int64_t key = 0; key < block.length; key += kSegmentKeys)
        attention.attend(key, std::min(kSegmentKeys, block.length - key));
      attention.write_results();
    });
  });
}

}  // namespace

EXPORT_KERNEL(encoder_attention)
