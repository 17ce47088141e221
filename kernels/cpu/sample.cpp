// Samples a token from each row of logits, as Kernels.sample in interface.py defines it.
//
// A row takes a handful of passes and no sort. Top-k collects a short list of candidates, and the
// later steps work on that list. Only a k of over a sixteenth of the vocabulary searches the whole
// row. Top-p never finds its threshold: it samples without the limit, and checks whether the winner
// is inside it.
#include "kernel.h"

// The arguments of `sample`. The options mirror SamplingMetadata in batch.py.
struct SampleArguments {
  float* logits;  // [rows, width]. The kernel overwrites them.
  int64_t rows;
  int64_t width;
  const float* temperature;   // [rows]
  const float* top_p;         // [rows]
  const float* min_p;         // [rows]
  const int32_t* top_k;       // [rows]
  const int32_t* vocab_size;  // [rows]
  const int64_t* rng_keys;    // [rows]
  int32_t* out;               // [rows]
  FIELDS(logits, rows, width, temperature, top_p, min_p, top_k, vocab_size, rng_keys, out)
};

namespace {

// Returns the index of the first maximum among `size` values, where `vector_at(i)` returns the
// values from index i on. Returns -1 if any value is NaN, or if the maximum is not finite.
template <class VectorAt>
int32_t argmax(int64_t size, VectorAt vector_at) {
  Vec lane_max = splat(-kInfinity);
  Ints lane_argmax{};
  Ints has_nan{};
  for (int64_t i = 0; i < size; i += kLanes) {
    Vec v = vector_at(i);
    lane_argmax = v > lane_max ? lane_indices() + int32_t(i) : lane_argmax;
    lane_max = maximum(v, lane_max);
    has_nan |= v != v;
  }
  const float max = reduce_max(lane_max);
  int32_t first = size;
  for (int lane = 0; lane < kLanes; ++lane) {
    if (has_nan[lane]) return -1;
    if (lane_max[lane] == max) first = std::min(first, lane_argmax[lane]);
  }
  return std::isfinite(max) ? first : -1;
}

// Returns the sum of `mass(value)` over those of `values` [size] that are at or above `threshold`.
template <class Mass>
float mass_from(const float* values, int64_t size, float threshold, Mass mass) {
  Vec sums[4] = {};  // Four independent sums hide the latency of the additions.
  for (int64_t i = 0; i < size; i += 4 * kLanes)
    unroll<4>([&](int j) {
      const Vec v = load(values + i + j * kLanes, size - i - j * kLanes, -kInfinity);
      sums[j] += v >= threshold ? mass(v) : Vec{};
    });
  return reduce_sum(sums[0] + sums[1] + sums[2] + sums[3]);
}

// Returns the k-th largest of `values` [size]. It searches a float's bits, in 32 passes.
float kth_largest(const float* values, int64_t size, int64_t k) {
  // A sort key is an unsigned integer that has the same order as its float. The lowest keys would
  // be NaNs, so they are raised to the key of -infinity.
  auto key_to_float = [](uint32_t sort_key) {
    sort_key = std::max(sort_key, 0x007fffffu);
    uint32_t bits = (sort_key >> 31) ? sort_key & 0x7fffffff : ~sort_key;
    return read<float>(&bits);
  };
  uint32_t sort_key = 0;
  for (uint32_t bit = 1u << 31; bit; bit >>= 1) {
    const float count =
        mass_from(values, size, key_to_float(sort_key | bit), [](Vec) { return splat(1); });
    if (count >= k) sort_key |= bit;
  }
  return key_to_float(sort_key);
}

// The tokens that may still be sampled, in the order of their ids.
struct Candidates {
  float* values;       // [size]: first their logits, and later their weights.
  const int32_t* ids;  // [size], or null if all the tokens are candidates.
  int64_t size;

  Vec values_at(int64_t i) const { return load(values + i, size - i, -kInfinity); }
  Words ids_at(int64_t i) const {
    return ids ? read<Words>(ids + i) : Words(lane_indices() + int32_t(i));
  }
};

// One thread's memory. Each array has room for a row, padded to whole vectors.
struct RowScratch {
  float* maxima;
  int32_t* ids;
};

// Returns a logit that at least k of the tokens reach, and usually not many more. The tokens are
// dealt into 8 * k sets, and the result is the k-th largest of the sets' maxima.
float top_k_lower_bound(const Candidates& all, int64_t k, float* maxima) {
  const int64_t num_maxima = round_up(8 * k, kLanes);
  std::fill_n(maxima, num_maxima, -kInfinity);
  for (int64_t first = 0; first < all.size; first += num_maxima)
    for (int64_t i = 0; i < std::min(num_maxima, all.size - first); i += kLanes)
      store(maxima + i, maximum(load(maxima + i), all.values_at(first + i)));
  return kth_largest(maxima, num_maxima, k);
}

// Returns the tokens whose logits reach `bound`. Their logits move to the front of `all.values`.
Candidates collect(const Candidates& all, float bound, int32_t* ids) {
  // A grammar leaves most logits at -infinity, and those tokens can never be sampled.
  bound = std::max(bound, std::numeric_limits<float>::lowest());
  int64_t size = 0;
  for (int64_t i = 0; i < all.size; i += kLanes) {
    const Vec logits = all.values_at(i);
    if (!Isa::any(logits >= bound)) continue;
    for (int lane = 0; lane < kLanes; ++lane) {
      if (logits[lane] < bound) continue;
      all.values[size] = logits[lane];
      ids[size++] = i + lane;
    }
  }
  return {all.values, ids, size};
}

// MurmurHash3's 32-bit finalizer.
Words murmur_mix(Words x) {
  x = (x ^ (x >> 16)) * 0x85ebca6bu;
  x = (x ^ (x >> 13)) * 0xc2b2ae35u;
  return x ^ (x >> 16);
}

// Returns -ln(u) for each token, where u is uniform in (0, 1) and is a hash of the key and the id.
Vec exponential_noise(uint64_t rng_key, Words token_ids) {
  Words bits = murmur_mix(murmur_mix(token_ids + uint32_t(rng_key)) ^ uint32_t(rng_key >> 32));
  return -fast_log((__builtin_convertvector(Ints(bits >> 9), Vec) + 0.5f) * 0x1p-23f);
}

// Replaces the logits with weights: probabilities, scaled so that the highest is 1. A logit under
// `min_logit` gets 0. Returns the sum of the weights.
float logits_to_weights(const Candidates& tokens, float min_logit, float max_logit,
                        float temperature) {
  const float scale = kLog2E / temperature;
  Vec weight_sum{};
  for (int64_t i = 0; i < tokens.size; i += kLanes) {
    const Vec logits = tokens.values_at(i);
    const Vec weights = logits >= min_logit ? fast_exp2((logits - max_logit) * scale) : Vec{};
    store(tokens.values + i, weights, tokens.size - i);
    weight_sum += weights;
  }
  return reduce_sum(weight_sum);
}

// Returns the index of the highest ratio of weight to noise, among the weights from `min_weight`
// up.
int32_t pick_winner(const Candidates& tokens, float min_weight, uint64_t rng_key) {
  return argmax(tokens.size, [&](int64_t i) {
    const Vec weights = tokens.values_at(i);
    const Ints is_allowed = weights >= min_weight;
    if (min_weight > 0 && !Isa::any(is_allowed)) return Vec{};
    return is_allowed ? weights / exponential_noise(rng_key, tokens.ids_at(i)) : Vec{};
  });
}

int32_t sample_row(const SampleArguments& args, int64_t row, RowScratch scratch) {
  Candidates tokens{args.logits + row * args.width, nullptr,
                    std::min<int64_t>(args.vocab_size[row], args.width)};
  const int32_t greedy_token = argmax(tokens.size, [&](int64_t i) { return tokens.values_at(i); });
  if (greedy_token < 0 || args.temperature[row] == 0) return greedy_token;
  const float max_logit = tokens.values[greedy_token];

  float min_logit = -kInfinity;
  const int64_t top_k = args.top_k[row];
  if (0 < top_k && top_k < tokens.size) {
    if (16 * top_k <= tokens.size)
      tokens = collect(tokens, top_k_lower_bound(tokens, top_k, scratch.maxima), scratch.ids);
    min_logit = kth_largest(tokens.values, tokens.size, top_k);
  }
  const float weight_sum = logits_to_weights(tokens, min_logit, max_logit, args.temperature[row]);

  // Top-p keeps a token if the heavier ones weigh less than the target. If it drops the winner, it
  // drops all the lighter tokens too, and the next round is among the heavier ones. A round
  // succeeds with a probability of at least top_p, and a failed round halves the weight left, on
  // average. A target of at least 1 keeps the most likely token, even if top_p is 0.
  const float target = std::max(1.f, args.top_p[row] * weight_sum);
  float min_weight = args.min_p[row];
  while (true) {
    const int32_t winner = pick_winner(tokens, min_weight, args.rng_keys[row]);
    if (winner < 0) return winner;
    min_weight = std::nextafter(tokens.values[winner], kInfinity);
    auto weigh_heavier = [&] {
      return mass_from(tokens.values, tokens.size, min_weight, [](Vec v) { return v; });
    };
    const bool is_kept = args.top_p[row] >= 1 || weigh_heavier() < target;
    if (is_kept) return tokens.ids ? tokens.ids[winner] : winner;
  }
}

// Each thread has one scratch row, and takes rows of logits until none is left.
void sample(ThreadPool& pool, const SampleArguments& args) {
  const int64_t num_tasks = std::min(args.rows, pool.num_threads());
  const int64_t width = round_up(args.width, kLanes);
  float* maxima = pool.scratch.allocate<float>(num_tasks * width);
  int32_t* ids = pool.scratch.allocate<int32_t>(num_tasks * width);
  std::atomic<int64_t> next_row{0};
  pool.parallel_for(num_tasks, [&](int64_t task) {
    const RowScratch scratch{maxima + task * width, ids + task * width};
    for (int64_t row = next_row++; row < args.rows; row = next_row++)
      args.out[row] = sample_row(args, row, scratch);
  });
}

}  // namespace

EXPORT_KERNEL(sample)
