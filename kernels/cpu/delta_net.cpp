// The gated delta net between its projections. delta_scan.h has the arithmetic on the state.
//
// The first job moves the convolution's tails: it saves those of the sources, and writes those of
// the targets. In the second job, a task is one value head of one sequence. It takes a few tokens
// at a time through the convolution, the scan and the norm, so nothing in between leaves the core.
// Value heads that share a key head each compute its query and key, which costs little beside the
// scan.
#include "delta_scan.h"

// The arguments of `delta_net`. They mirror DeltaNetParams and StateBatch in interface.py.
struct DeltaNetArguments {
  StatePool states;
  int64_t key_heads;
  int64_t value_heads;
  int64_t key_size;
  int64_t value_size;
  const float* conv_weight;  // [conv_width, channels]
  int64_t conv_width;
  const float* decay_rates;  // [value_heads]
  const float* decay_bias;   // [value_heads]
  const float* norm_weight;  // [value_size]
  double epsilon;
  const float* x;  // [tokens, width]: queries, keys, values, z, b and a.
  int64_t num_sequences;
  const int32_t* query_starts;  // [num_sequences + 1]
  const int32_t* sources;       // [num_sequences]
  const int32_t* targets;       // [tokens]
  float* out;                   // [tokens, value_heads, value_size]
  FIELDS(states, key_heads, value_heads, key_size, value_size, conv_weight, conv_width, decay_rates,
         decay_bias, norm_weight, epsilon, x, num_sequences, query_starts, sources, targets, out)

  int64_t key_width() const { return key_heads * key_size; }
  int64_t value_width() const { return value_heads * value_size; }
  int64_t channels() const { return 2 * key_width() + value_width(); }
  int64_t width() const { return channels() + value_width() + 2 * value_heads; }
  int64_t tail_tokens() const { return conv_width - 1; }
};

namespace {

constexpr int64_t kTailChannelsPerTask = 1024;
constexpr int64_t kRunTokens = 32;  // A strip of the state takes this many tokens in a row.

// One sequence's tokens in this step, and the convolution's inputs before them.
struct SequenceInputs {
  int64_t first_token;
  int64_t num_tokens;
  const float* x;  // [num_tokens, width]
  int64_t width;
  float* tail_end;  // The end of a copy of the source's tail, which is [tail tokens, channels].
  int64_t channels;

  SequenceInputs(const DeltaNetArguments& args, float* tails, int64_t sequence)
      : first_token(args.query_starts[sequence]),
        num_tokens(args.query_starts[sequence + 1] - first_token),
        x(args.x + first_token * args.width()),
        width(args.width()),
        tail_end(tails + (sequence + 1) * args.tail_tokens() * args.channels()),
        channels(args.channels()) {}

  // Returns a token's inputs. Those before this step have negative indices.
  const float* row(int64_t index) const {
    return index >= 0 ? x + index * width : tail_end + index * channels;
  }
};

// Moves `count` channels of a sequence's tails. The source is saved first, because it may be one of
// the targets.
void move_tails(const DeltaNetArguments& args, const SequenceInputs& inputs, int32_t source,
                int64_t first_channel, int64_t count) {
  const int64_t tail_tokens = args.tail_tokens();
  auto for_each_run = [&](int32_t state, int64_t age, auto body) {
    const int64_t tail_start = args.value_width() * args.key_size;
    const int64_t first = tail_start + (tail_tokens - age) * inputs.channels + first_channel;
    args.states.for_each_run(state, first, count, body);
  };
  for (int64_t age = tail_tokens; age > 0; --age) {
    float* saved = inputs.tail_end - age * inputs.channels + first_channel;
    if (source == kNoState) {
      std::fill_n(saved, count, 0.f);
      continue;
    }
    for_each_run(source, age, [&](const float* stored, int64_t done, int64_t length) {
      std::copy_n(stored, length, saved + done);
    });
  }
  for (int64_t index = 0; index < inputs.num_tokens; ++index) {
    const int32_t target = args.targets[inputs.first_token + index];
    if (target == kNoState) continue;
    for (int64_t age = tail_tokens; age > 0; --age) {
      const float* row = inputs.row(index + 1 - age) + first_channel;
      for_each_run(target, age, [&](float* stored, int64_t done, int64_t length) {
        std::copy_n(row + done, length, stored);
      });
    }
  }
}

// Applies the convolution and SiLU to `size` channels of a token. `out` is padded to whole vectors.
[[gnu::flatten]] void convolve(const DeltaNetArguments& args, const SequenceInputs inputs,
                               int64_t index, int64_t first_channel, int64_t size, float* out) {
  const int64_t num_taps = args.conv_width;
  const float* weights = args.conv_weight + first_channel;
  auto convolve_vector = [&](int64_t i, int64_t count) {
    Vec sum{};
    for (int64_t tap = 0; tap < num_taps; ++tap) {
      const float* row = inputs.row(index + tap + 1 - num_taps) + first_channel;
      const Vec weight = load(weights + tap * inputs.channels + i, count);
      sum = multiply_add(weight, load(row + i, count), sum);
    }
    store(out + i, silu(sum));
  };
  int64_t i = 0;
  for (; i + kLanes <= size; i += kLanes) convolve_vector(i, kLanes);
  if (i < size) convolve_vector(i, size - i);
}

// Scales `x` [size], which is padded with zeros to whole vectors, to the given length.
void normalize(float* x, int64_t size, float length) {
  Vec squares{};
  for (int64_t i = 0; i < size; i += kLanes)
    squares = multiply_add(load(x + i), load(x + i), squares);
  const float scale = length / std::sqrt(reduce_sum(squares) + 1e-6f);
  for (int64_t i = 0; i < size; i += kLanes) store(x + i, load(x + i) * scale);
}

// Returns ln(1 + e^x).
Vec softplus(Vec x) {
  const Vec power = fast_exp2((x > 0.f ? -x : x) * kLog2E);
  const Vec sum = 1.f + power;
  // The last factor undoes the rounding of the sum, which would lose most of a small power.
  const Vec logarithm = sum == 1.f ? power : fast_log(sum) * (power / (sum - 1.f));
  return maximum(x, Vec{}) + logarithm;
}

// Where one value head's inputs begin in a row of `x`.
struct HeadColumns {
  int64_t query;
  int64_t key;
  int64_t value;
  int64_t z;
  int64_t b;
  int64_t a;

  HeadColumns(const DeltaNetArguments& args, int64_t head)
      : query(head / (args.value_heads / args.key_heads) * args.key_size),
        key(args.key_width() + query),
        value(2 * args.key_width() + head * args.value_size),
        z(args.value_width() + value),
        b(args.channels() + args.value_width() + head),
        a(args.value_heads + b) {}
};

void prepare_token(const DeltaNetArguments& args, const SequenceInputs& inputs, int64_t head,
                   const HeadColumns& columns, int64_t index, DeltaToken& token) {
  convolve(args, inputs, index, columns.query, args.key_size, token.query);
  convolve(args, inputs, index, columns.key, args.key_size, token.key);
  convolve(args, inputs, index, columns.value, args.value_size, token.value);
  normalize(token.query, args.key_size, 1 / std::sqrt(float(args.key_size)));
  normalize(token.key, args.key_size, 1);
  const float* row = inputs.row(index);
  const Vec time_step = softplus(splat(row[columns.a] + args.decay_bias[head]));
  token.decay = fast_exp2(time_step * (args.decay_rates[head] * -kLog2E))[0];
  token.beta = sigmoid(splat(row[columns.b]))[0];
  token.target = args.targets[inputs.first_token + index];
  token.out = args.out + (inputs.first_token + index) * args.value_width() + head * args.value_size;
}

void run_head(const DeltaNetArguments& args, const SequenceInputs& inputs, int32_t source,
              int64_t head) {
  const HeadColumns columns(args, head);
  HeadScan scan(args.states, head, args.key_size, source);
  DeltaToken tokens[kRunTokens];
  for (int64_t first = 0; first < inputs.num_tokens; first += kRunTokens) {
    const int64_t count = std::min(kRunTokens, inputs.num_tokens - first);
    for (int64_t i = 0; i < count; ++i)
      prepare_token(args, inputs, head, columns, first + i, tokens[i]);
    scan.run(tokens, count);
    for (int64_t i = 0; i < count; ++i) {
      float* out = tokens[i].out;
      rms_norm(out, args.norm_weight, args.value_size, args.epsilon, out);
      gate_row({Gate::kSilu}, inputs.row(first + i) + columns.z, out, args.value_size, out);
    }
  }
}

void delta_net(ThreadPool& pool, const DeltaNetArguments& args) {
  const int64_t channels = args.channels();
  float* tails = pool.scratch.allocate<float>(args.num_sequences * args.tail_tokens() * channels);
  // Runs `body(inputs, source, part)` for each of the parts of each sequence that has tokens.
  auto for_each_part = [&](int64_t num_parts, auto body) {
    pool.parallel_for(args.num_sequences * num_parts, [&](int64_t task) {
      const int64_t sequence = task / num_parts;
      const SequenceInputs inputs(args, tails, sequence);
      if (inputs.num_tokens > 0) body(inputs, args.sources[sequence], task % num_parts);
    });
  };
  const int64_t num_tail_parts = ceil_div(channels, kTailChannelsPerTask);
  for_each_part(num_tail_parts, [&](const SequenceInputs& inputs, int32_t source, int64_t part) {
    const int64_t first = part * kTailChannelsPerTask;
    move_tails(args, inputs, source, first, std::min(kTailChannelsPerTask, channels - first));
  });
  for_each_part(args.value_heads, [&](const SequenceInputs& inputs, int32_t source, int64_t head) {
    run_head(args, inputs, source, head);
  });
}

}  // namespace

EXPORT_KERNEL(delta_net)
