// Samples a token from each row of logits, as Kernels.sample in interface.py defines it.
//
// Each row is a task. Top-k and top-p find their thresholds by binary search over the bits of a
// float. That takes 32 passes over a row that is in the cache, which is much faster than a sort.
#include "kernel.h"

// The arguments of `sample`. The options mirror SamplingMetadata in interface.py.
struct SampleArguments {
  float* logits;  // [rows, width]. The kernel overwrites them.
  int64_t rows;
  int64_t width;
  const float* temperature;   // [rows]
  const float* top_p;         // [rows]
  const float* min_p;         // [rows]
  const int32_t* top_k;       // [rows]
  const int32_t* vocab_size;  // [rows]
  const uint64_t* rng_keys;   // [rows]
  int32_t* out;               // [rows]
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

// Returns the highest threshold for which the sum of `mass(value)`, over those of `values` [size]
// that are at or above the threshold, reaches `target`. For top-k, each value's mass is 1. For
// top-p, it is the value itself.
template <class Mass>
float find_threshold(const float* values, int64_t size, float target, Mass mass) {
  // A sort key is an unsigned integer that has the same order as its float. The lowest keys would
  // be NaNs, so they are raised to the key of -infinity.
  auto key_to_float = [](uint32_t sort_key) {
    sort_key = std::max(sort_key, 0x007fffffu);
    uint32_t bits = (sort_key >> 31) ? sort_key & 0x7fffffff : ~sort_key;
    return read<float>(&bits);
  };
  uint32_t sort_key = 0;
  for (uint32_t bit = 1u << 31; bit; bit >>= 1) {
    const float candidate = key_to_float(sort_key | bit);
    Vec sums[4] = {};  // Four independent sums hide the latency of the additions.
    for (int64_t i = 0; i < size; i += 4 * kLanes)
      unroll<4>([&](int j) {
        Vec v = load(values + i + j * kLanes, size - i - j * kLanes, -kInfinity);
        sums[j] += v >= candidate ? mass(v) : Vec{};
      });
    if (reduce_sum(sums[0] + sums[1] + sums[2] + sums[3]) >= target) sort_key |= bit;
  }
  return key_to_float(sort_key);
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

int32_t sample_row(const SampleArguments& args, int64_t row) {
  float* values = args.logits + row * args.width;
  const int64_t size = std::min<int64_t>(args.vocab_size[row], args.width);
  auto vector_at = [&](int64_t i) { return load(values + i, size - i, -kInfinity); };

  const int32_t greedy_token = argmax(size, vector_at);
  if (greedy_token < 0 || args.temperature[row] == 0) return greedy_token;

  float min_logit = -kInfinity;
  if (0 < args.top_k[row] && args.top_k[row] < size)
    min_logit = find_threshold(values, size, args.top_k[row], [](Vec) { return splat(1); });

  // This loop replaces the logits with weights: probabilities, scaled so that the highest is 1.
  const float max_logit = values[greedy_token];
  const float scale = kLog2E / args.temperature[row];
  Vec weight_sum{};
  for (int64_t i = 0; i < size; i += kLanes) {
    Vec weight = vector_at(i) >= min_logit ? fast_exp2((vector_at(i) - max_logit) * scale) : Vec{};
    store(values + i, weight, size - i);
    weight_sum += weight;
  }

  float min_weight = args.min_p[row];
  if (args.top_p[row] < 1) {
    // A target of at least 1 keeps the most likely token, even if top_p is 0.
    float target = std::max(1.f, args.top_p[row] * reduce_sum(weight_sum));
    min_weight = std::max(min_weight,
                          find_threshold(values, size, target, [](Vec weight) { return weight; }));
  }
  return argmax(size, [&](int64_t i) {
    Vec noise = exponential_noise(args.rng_keys[row], Words(lane_indices() + int32_t(i)));
    return vector_at(i) >= min_weight ? vector_at(i) / noise : Vec{};
  });
}

}  // namespace

void sample(ThreadPool& pool, const SampleArguments& args) {
  pool.parallel_for(args.rows, [&](int64_t row) { args.out[row] = sample_row(args, row); });
}
