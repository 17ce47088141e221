// The kernels of a mixture-of-experts layer: `route` chooses each token's experts, and `experts`
// runs them and adds up their results.
//
// `experts` gives each choice of each token a row, and sorts the rows by expert. One multiplication
// then computes all the gate and up projections, and another all the down projections. A row's
// result does not depend on its neighbours, and a token adds its rows in the order of its choices,
// so the batch changes nothing.
#include "linear.h"
#include "routing.h"

// The arguments of `route`.
struct RouteArguments {
  RoutingParams params;
  const float* logits;  // [num_tokens, num_experts]
  int64_t num_tokens;
  float* weights;       // [num_tokens, per_token]
  int32_t* expert_ids;  // [num_tokens, per_token]
  FIELDS(params, logits, num_tokens, weights, expert_ids)
};

// The arguments of `experts`.
struct ExpertsArguments {
  // The segments of every expert's gate and up projections, and then of every down projection.
  Table<Segment> segments;
  const int32_t* segment_starts;  // [2 * num_experts + 1]: each weight's first segment.
  int64_t num_experts;
  int64_t hidden_size;
  int64_t inner_size;
  Activation activation;
  const float* x;  // [num_tokens, hidden_size]
  int64_t num_tokens;
  int64_t per_token;
  const float* weights;             // [num_tokens, per_token]
  const int32_t* expert_ids;        // [num_tokens, per_token]. An id out of range adds nothing.
  const float* shared_values;       // [num_tokens, hidden_size], or null
  const float* shared_gate_logits;  // [num_tokens], or null
  float* out;                       // [num_tokens, hidden_size]
  FIELDS(segments, segment_starts, num_experts, hidden_size, inner_size, activation, x, num_tokens,
         per_token, weights, expert_ids, shared_values, shared_gate_logits, out)
};

namespace {

// A longer batch takes several passes, which bounds the scratch memory. Each pass reads the weights
// again, so it needs enough tokens to give each of a hundred experts a few tiles of rows.
constexpr int64_t kMaxTokensPerPass = 640;
constexpr int32_t kNoRow = -1;

void route(ThreadPool& pool, const RouteArguments& args) {
  constexpr int64_t kMinTokensPerTask = 16;
  const RoutingParams& params = args.params;
  const int64_t max_tasks = ceil_div(args.num_tokens, kMinTokensPerTask);
  const int64_t num_tasks = std::min(pool.min_tasks(), max_tasks);
  const int64_t memory_size = TokenRouter::memory_size(params);
  float* memory = pool.scratch.allocate<float>(num_tasks * memory_size);
  pool.parallel_for(num_tasks, [&](int64_t task) {
    TokenRouter router(params, memory + task * memory_size);
    const int64_t end = (task + 1) * args.num_tokens / num_tasks;
    for (int64_t token = task * args.num_tokens / num_tasks; token < end; ++token) {
      const int64_t first_choice = token * params.per_token;
      router.route(args.logits + token * params.num_experts, args.weights + first_choice,
                   args.expert_ids + first_choice);
    }
  });
}

// The choices of some tokens, as rows that are sorted by expert.
struct SortedRows {
  int32_t* expert_starts;  // [num_experts + 1]: each expert's first row.
  int32_t* row_tokens;     // [rows]: each row's token.
  int32_t* choice_rows;    // [tokens, per_token]: each choice's row, or kNoRow.
  int64_t num_rows;
};

// This is a counting sort.
SortedRows sort_by_expert(Scratch& scratch, const ExpertsArguments& args) {
  const int64_t num_choices = args.num_tokens * args.per_token;
  int32_t* starts = scratch.allocate<int32_t>(args.num_experts + 1);
  int32_t* row_tokens = scratch.allocate<int32_t>(num_choices);
  int32_t* choice_rows = scratch.allocate<int32_t>(num_choices);
  std::fill_n(starts, args.num_experts + 1, 0);
  // A choice's row is counted from its expert's first row, until those are known.
  for (int64_t choice = 0; choice < num_choices; ++choice) {
    const int32_t expert = args.expert_ids[choice];
    const bool exists = expert >= 0 && expert < args.num_experts;
    choice_rows[choice] = exists ? starts[expert + 1]++ : kNoRow;
  }
  for (int64_t expert = 0; expert < args.num_experts; ++expert)
    starts[expert + 1] += starts[expert];
  for (int32_t token = 0; token < args.num_tokens; ++token) {
    for (int64_t choice = token * args.per_token; choice < (token + 1) * args.per_token; ++choice) {
      if (choice_rows[choice] == kNoRow) continue;
      choice_rows[choice] += starts[args.expert_ids[choice]];
      row_tokens[choice_rows[choice]] = token;
    }
  }
  return {starts, row_tokens, choice_rows, starts[args.num_experts]};
}

// Writes a range for each expert that has rows, and returns their number. Expert e's weight is
// number `first_weight + e` in `segment_starts`.
int64_t list_ranges(const ExpertsArguments& args, const SortedRows& rows, int64_t first_weight,
                    RowRange* ranges) {
  int64_t num_ranges = 0;
  for (int64_t expert = 0; expert < args.num_experts; ++expert) {
    const int64_t first_row = rows.expert_starts[expert];
    const int64_t num_rows = rows.expert_starts[expert + 1] - first_row;
    if (num_rows == 0) continue;
    const int32_t* starts = args.segment_starts + first_weight + expert;
    const Segment* segments = args.segments.items + starts[0];
    ranges[num_ranges++] = {segments, starts[1] - starts[0], first_row, num_rows};
  }
  return num_ranges;
}

// Writes the weighted sum of a token's rows of `terms` [rows, hidden_size], and its shared expert.
void add_terms(const ExpertsArguments& args, const SortedRows& rows, const float* terms,
               int64_t token) {
  const int64_t size = args.hidden_size;
  const int64_t per_token = args.per_token;
  const int32_t* choice_rows = rows.choice_rows + token * per_token;
  const float* weights = args.weights + token * per_token;
  const float* shared = args.shared_values ? args.shared_values + token * size : nullptr;
  const Vec shared_weight =
      args.shared_gate_logits ? sigmoid(splat(args.shared_gate_logits[token])) : splat(1);
  float* out = args.out + token * size;
  auto add_vector = [&](int64_t i, int64_t count) {
    Vec sum{};
    for (int64_t choice = 0; choice < per_token; ++choice) {
      if (choice_rows[choice] == kNoRow) continue;
      sum += load(terms + choice_rows[choice] * size + i, count) * weights[choice];
    }
    if (shared) sum += load(shared + i, count) * shared_weight;
    store(out + i, sum, count);
  };
  int64_t i = 0;
  for (; i + kLanes <= size; i += kLanes) add_vector(i, kLanes);
  if (i < size) add_vector(i, size - i);
}

void run_pass(ThreadPool& pool, const ExpertsArguments& args) {
  const Scratch::Scope scope(pool.scratch);
  const SortedRows rows = sort_by_expert(pool.scratch, args);
  RowRange* ranges = pool.scratch.allocate<RowRange>(args.num_experts);
  float* inner = pool.scratch.allocate<float>(rows.num_rows * args.inner_size);
  float* terms = pool.scratch.allocate<float>(rows.num_rows * args.hidden_size);

  const InputRows tokens{args.x, args.num_tokens, args.hidden_size, rows.row_tokens};
  const int64_t num_ranges = list_ranges(args, rows, 0, ranges);
  multiply(pool, {tokens, ranges, num_ranges, args.activation, inner, args.inner_size});

  const InputRows inner_rows{inner, rows.num_rows, args.inner_size, nullptr};
  list_ranges(args, rows, args.num_experts, ranges);
  multiply(pool, {inner_rows, ranges, num_ranges, {Gate::kNone}, terms, args.hidden_size});

  for_each_row(pool, args.num_tokens, [&](int64_t token) { add_terms(args, rows, terms, token); });
}

// Returns the arguments for the tokens from `begin` up to `end`.
ExpertsArguments select_tokens(ExpertsArguments args, int64_t begin, int64_t end) {
  args.num_tokens = end - begin;
  args.x += begin * args.hidden_size;
  args.weights += begin * args.per_token;
  args.expert_ids += begin * args.per_token;
  if (args.shared_values) args.shared_values += begin * args.hidden_size;
  if (args.shared_gate_logits) args.shared_gate_logits += begin;
  args.out += begin * args.hidden_size;
  return args;
}

void experts(ThreadPool& pool, const ExpertsArguments& args) {
  const int64_t num_passes = ceil_div(args.num_tokens, kMaxTokensPerPass);
  for (int64_t pass = 0; pass < num_passes; ++pass) {
    const int64_t begin = pass * args.num_tokens / num_passes;
    const int64_t end = (pass + 1) * args.num_tokens / num_passes;
    run_pass(pool, select_tokens(args, begin, end));
  }
}

}  // namespace

EXPORT_KERNEL(route)
EXPORT_KERNEL(experts)
