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

// A matrix that is read one element at a time, in either direction.
struct Strided {
  const float* values;
  int64_t row_stride;
  int64_t term_stride;
};

// Adds left [Rows, num_terms] @ right [num_terms, Vectors] to `sums` [Rows, Vectors], or with
// `Overwrites` stores it there.
template <int Rows, int Vectors, bool Overwrites>
[[gnu::flatten, gnu::noinline]] void multiply_tile(Strided left, const Vec (*right)[Vectors],
                                                   int64_t num_terms, Vec (*sums)[Vectors]) {
  Tile<float, Rows, Vectors> tile;
  if constexpr (!Overwrites)
    unroll<Rows>([&](int row) { unroll<Vectors>([&](int v) { tile.sums[row][v] = sums[row][v]; }); });
  const int64_t row_stride = Overwrites ? left.row_stride : 1;
  const auto* const end = right + num_terms;
  do {
    tile.accumulate([&](int row) { return left.values + row * row_stride; },
                    [&](int v) { return reinterpret_cast<const float*>(*right + v); });
    left.values += left.term_stride;
  } while (++right < end);
  tile.for_each_sum([&](int row, int v, Vec sum) { sums[row][v] = sum; });
}

// Does the same for any number of rows.
template <int Vectors, bool Overwrites>
void multiply(Strided left, int64_t num_rows, const Vec (*right)[Vectors], int64_t num_terms,
              Vec (*sums)[Vectors]) {
  for (int64_t row = 0; row < num_rows; row += kTileRows) {
    dispatch_constant<kTileRows>(num_rows - row, [&](auto rows) {
      multiply_tile<decltype(rows)::value, Vectors, Overwrites>(left, right, num_terms, sums + row);
    });
    left.values += kTileRows * left.row_stride;
  }
}

// The attention of a block's queries over the keys so far. Scores are multiplied by log2(e).
template <int Vectors>
class BlockAttention {
 public:
  BlockAttention(const EncoderAttentionArguments& args, const QueryBlock& block)
      : args_(args), block_(block) {
    const float scale = args.scale * kLog2E;
    std::memset(queries_, 0, args.head_size * sizeof queries_[0]);
    std::memset(results_, 0, args.head_size * sizeof results_[0]);
    for (int64_t query = 0; query < block.num_queries; ++query) {
      const float* from = head_of(block.first_query + query, 0);
      float* to = reinterpret_cast<float*>(queries_) + query;
      for (int64_t dim = 0; dim < args.head_size; ++dim) to[dim * kMaxQueries] = from[dim];
    }
    for (int64_t dim = 0; dim < args.head_size; ++dim)
      unroll<Vectors>([&](int v) { queries_[dim][v] *= scale; });
    unroll<Vectors>([&](int v) { max_scores_[v] = splat(-1e30f); });
  }

  void attend(int64_t first_key, int64_t num_keys) {
    const Strided keys{head_of(first_key, 1), args_.qkv_width(), 1};
    multiply<Vectors, true>(keys, num_keys, queries_, args_.head_size, scores_);
    if (args_.position_bias) add_position_bias(first_key, num_keys);
    compute_weights(num_keys);
    const Strided values{head_of(first_key, 2), 1, args_.qkv_width()};
    multiply<Vectors, false>(values, args_.head_size, scores_, num_keys, results_);
  }

  void write_results() {
    const int64_t size = args_.head_size;
    unroll<Vectors>([&](int v) {
      const Vec inverse_sum = 1.f / weight_sums_[v];
      for (int64_t dim = 0; dim < size; ++dim) results_[dim][v] *= inverse_sum;
    });
    for (int64_t query = 0; query < block_.num_queries; ++query) {
      const int64_t token = block_.first_token + block_.first_query + query;
      const float* from = reinterpret_cast<const float*>(results_) + query;
      float* to = args_.out + token * args_.out_width() + block_.head * size;
      for (int64_t dim = 0; dim < size; ++dim) to[dim] = from[dim * kMaxQueries];
    }
  }

 private:
  static constexpr int64_t kMaxQueries = Vectors * kLanes;

  // Returns this head's query (`part` 0), key (1) or value (2) at a position.
  const float* head_of(int64_t position, int64_t part) const {
    const float* row = args_.qkv + (block_.first_token + position) * args_.qkv_width();
    return row + part * args_.out_width() + block_.head * args_.head_size;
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
