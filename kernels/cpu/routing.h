// Chooses one token's experts from its router logits. Python's RoutingParams has the rules.
#pragma once

#include "kernel.h"

// The values match _SCORING_CODES in experts.py.
enum class RouterScoring : int64_t { kSoftmax, kSigmoid };

// It mirrors RoutingParams in layer_types.py.
struct RoutingParams {
  int64_t num_experts;
  int64_t per_token;
  RouterScoring scoring;
  int64_t normalizes_weights;
  double scale;
  const float* selection_bias;  // [num_experts], or null
  int64_t num_groups;
  int64_t groups_per_token;
  const float* expert_scales;  // [num_experts], or null
  FIELDS(num_experts, per_token, scoring, normalizes_weights, scale, selection_bias, num_groups,
         groups_per_token, expert_scales)
};

// Routes one token after another, in working memory of its own.
class TokenRouter {
 public:
  // The size of the working memory, in floats. It is whole cache lines.
  static int64_t memory_size(const RoutingParams& params) { return 4 * padded_size(params); }

  TokenRouter(const RoutingParams& params, float* memory)
      : params_(params),
        scores_(memory),
        merits_(memory + padded_size(params)),
        group_merits_(memory + 2 * padded_size(params)),
        keys_(reinterpret_cast<int32_t*>(memory + 3 * padded_size(params))) {}

  // `logits` is [num_experts]. The results, `weights` and `expert_ids`, are [per_token].
  void route(const float* logits, float* weights, int32_t* expert_ids) {
    const int64_t count = params_.num_experts;
    if (params_.scoring == RouterScoring::kSoftmax) {
      score_by_softmax(logits);
    } else {
      for (int64_t i = 0; i < count; i += kLanes)
        store(scores_ + i, sigmoid(load(logits + i, count - i)));
    }
    for (int64_t i = 0; i < count; i += kLanes) {
      const Vec bias = params_.selection_bias ? load(params_.selection_bias + i, count - i) : Vec{};
      store(merits_ + i, load(scores_ + i) + bias);
    }
    if (params_.groups_per_token < params_.num_groups) leave_out_groups();

    set_keys(merits_, count);
    float sum = 0;
    for (int64_t choice = 0; choice < params_.per_token; ++choice) {
      expert_ids[choice] = take_highest(count);
      weights[choice] = scores_[expert_ids[choice]];
      sum += weights[choice];
    }
    // Every sigmoid of a token can underflow to 0.
    const float divisor = params_.normalizes_weights ? sum + 1e-20f : 1;
    for (int64_t choice = 0; choice < params_.per_token; ++choice) {
      weights[choice] = weights[choice] / divisor * float(params_.scale);
      if (params_.expert_scales) weights[choice] *= params_.expert_scales[expert_ids[choice]];
    }
  }

 private:
  static constexpr int32_t kTaken = std::numeric_limits<int32_t>::min();  // It is below every key.
  static constexpr int32_t kNanKey = std::numeric_limits<int32_t>::max();

  static int64_t padded_size(const RoutingParams& params) {
    return round_up(params.num_experts, kCacheLineBytes / sizeof(float));
  }

  void score_by_softmax(const float* logits) {
    const int64_t count = params_.num_experts;
    auto load_logits = [&](int64_t i) { return load(logits + i, count - i, -kInfinity); };
    Vec lane_max = splat(-kInfinity);
    for (int64_t i = 0; i < count; i += kLanes) lane_max = maximum(lane_max, load_logits(i));
    const float max_logit = reduce_max(lane_max);
    Vec sums{};
    for (int64_t i = 0; i < count; i += kLanes) {
      const Vec power = fast_exp2((load_logits(i) - max_logit) * kLog2E);
      store(scores_ + i, power);
      sums += power;
    }
    const float sum = reduce_sum(sums);
    for (int64_t i = 0; i < count; i += kLanes) store(scores_ + i, load(scores_ + i) / sum);
  }

  // Sets the merits outside the token's best groups to -infinity.
  void leave_out_groups() {
    const int64_t size = params_.num_experts / params_.num_groups;
    for (int64_t group = 0; group < params_.num_groups; ++group) {
      const float* merits = merits_ + group * size;
      set_keys(merits, size);
      group_merits_[group] = merits[take_highest(size)];
      if (size > 1) group_merits_[group] += merits[take_highest(size)];
    }
    set_keys(group_merits_, params_.num_groups);
    for (int64_t i = 0; i < params_.groups_per_token; ++i) take_highest(params_.num_groups);
    for (int64_t group = 0; group < params_.num_groups; ++group)
      if (keys_[group] != kTaken) std::fill_n(merits_ + group * size, size, -kInfinity);
  }

  // Turns `values` [count] into integers of the same order. NaN is the highest, as in torch's sort,
  // so there is always a highest key.
  void set_keys(const float* values, int64_t count) {
    for (int64_t i = 0; i < count; i += kLanes) {
      const Vec value = load(values + i, count - i);
      const Ints magnitude = Ints(value) & 0x7fffffff;
      Ints key = value < 0.f ? -magnitude : magnitude;
      key = magnitude > Ints(splat(kInfinity)) ? Ints{} + kNanKey : key;
      write(keys_ + i, lane_indices() < int32_t(count - i) ? key : Ints{} + kTaken);
    }
  }

  // Returns the index of the first of the highest keys, and marks it as taken.
  int32_t take_highest(int64_t count) {
    Ints lane_max = Ints{} + kTaken;
    Ints lane_index{};
    for (int32_t i = 0; i < count; i += kLanes) {
      const Ints keys = read<Ints>(keys_ + i);
      lane_index = keys > lane_max ? lane_indices() + i : lane_index;
      lane_max = maximum(keys, lane_max);
    }
    // The lowest index is the highest of the negated ones.
    const Ints is_highest = lane_max == reduce_max(lane_max);
    const int32_t index = -reduce_max(is_highest ? -lane_index : Ints{} + kTaken);
    keys_[index] = kTaken;
    return index;
  }

  const RoutingParams& params_;
  // Each of these has room for a value for each expert, in whole vectors.
  float* const scores_;
  float* const merits_;  // The scores with the selection bias.
  float* const group_merits_;
  int32_t* const keys_;
};
