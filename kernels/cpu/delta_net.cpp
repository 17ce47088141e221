// The gated delta net between its projections. delta_scan.h has the arithmetic on the state.
//
// The first job moves the convolution's tails: it saves those of the sources, and writes those of
// the targets. In the second job, a task is one value head of one sequence. It takes a few tokens
// at a time through the convolution, the scan and the norm, so nothing in between leaves the core.
// Value heads that share a key head each compute its query and key, which costs little beside the
// scan.
#include "delta_scan.h"

// The arguments of `delta_net`. They mirror Python's DeltaNetParams and StateBatch.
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

// Applies the convolution and SiLU to `Vectors` vectors of a token's channels, of `lanes` each.
template <int Vectors>
void convolve_vectors(const DeltaNetArguments& args, const SequenceInputs& inputs, int64_t index,
                      int64_t first_channel, int64_t lanes, float* out) {
  Vec sums[Vectors] = {};
  for (int64_t tap = 0; tap < args.conv_width; ++tap) {
    const float* row = inputs.row(index + tap - args.tail_tokens()) + first_channel;
    const float* weights = args.conv_weight + tap * inputs.channels + first_channel;
    unroll<Vectors>([&](int v) {
      const Vec weight = load(weights + v * kLanes, lanes);
      sums[v] = multiply_add(weight, load(row + v * kLanes, lanes), sums[v]);
    });
  }
  unroll<Vectors>([&](int v) { store(out + v * kLanes, silu(sums[v])); });
}

// Does the same for `size` channels. `out` is padded with zeros to whole vectors.
[[gnu::flatten]] void convolve(const DeltaNetArguments& args, const SequenceInputs& inputs,
                               int64_t index, int64_t first_channel, int64_t size, float* out) {
  constexpr int kVectors = 4;  // One vector alone would wait for its own results.
  int64_t i = 0;
  for (; i + kVectors * kLanes <= size; i += kVectors * kLanes)
    convolve_vectors<kVectors>(args, inputs, index, first_channel + i, kLanes, out + i);
  for (; i < size; i += kLanes)
    convolve_vectors<1>(args, inputs, index, first_channel + i, size - i, out + i);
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

// One value head of one sequence: the task of the second job.
class HeadTask {
 public:
  HeadTask(const DeltaNetArguments& args, const SequenceInputs& inputs, int64_t head)
      : args_(args),
        inputs_(inputs),
        head_(head),
        query_column_(head / (args.value_heads / args.key_heads) * args.key_size),
        key_column_(args.key_width() + query_column_),
        value_column_(2 * args.key_width() + head * args.value_size),
        z_column_(args.value_width() + value_column_),
        b_column_(args.channels() + args.value_width() + head),
        a_column_(args.value_heads + b_column_) {}

  void run(int32_t source) const {
    HeadScan scan(args_.states, head_, args_.key_size, source);
    DeltaToken tokens[kRunTokens];
    for (int64_t first = 0; first < inputs_.num_tokens; first += kRunTokens) {
      const int64_t count = std::min(kRunTokens, inputs_.num_tokens - first);
      for (int64_t i = 0; i < count; ++i) prepare_token(first + i, tokens[i]);
      for (int64_t i = 0; i < count; i += kLanes)
        prepare_gates(first + i, std::min<int64_t>(kLanes, count - i), tokens + i);
      scan.run(tokens, count, [&](int64_t i) { prefetch_token(first + kRunTokens + i); });
      for (int64_t i = 0; i < count; ++i) finish_token(first + i);
    }
  }

 private:
  float* result(int64_t index) const {
    const int64_t token = inputs_.first_token + index;
    return args_.out + token * args_.value_width() + head_ * args_.value_size;
  }

  // A head's inputs and results are pieces of long rows, which no hardware prefetcher follows.
  void prefetch_token(int64_t index) const {
    if (index >= inputs_.num_tokens) return;
    auto prefetch_floats = [](const float* floats, int64_t count) {
      for (int64_t i = 0; i < count; i += kCacheLineBytes / sizeof(float)) prefetch(floats + i);
    };
    const float* row = inputs_.row(index);
    prefetch_floats(row + query_column_, args_.key_size);
    prefetch_floats(row + key_column_, args_.key_size);
    prefetch_floats(row + value_column_, args_.value_size);
    prefetch_floats(row + z_column_, args_.value_size);
    prefetch(row + b_column_);
    prefetch(row + a_column_);
    prefetch_floats(result(index), args_.value_size);
  }

  // Sets all of a token but its gates.
  void prepare_token(int64_t index, DeltaToken& token) const {
    convolve(args_, inputs_, index, query_column_, args_.key_size, token.query);
    convolve(args_, inputs_, index, key_column_, args_.key_size, token.key);
    convolve(args_, inputs_, index, value_column_, args_.value_size, token.value);
    normalize(token.query, args_.key_size, 1 / std::sqrt(float(args_.key_size)));
    normalize(token.key, args_.key_size, 1);
    token.target = args_.targets[inputs_.first_token + index];
    token.out = result(index);
  }

  // Sets the decay and the beta of `tokens` [count], from token `first` on. A lane is a token.
  void prepare_gates(int64_t first, int64_t count, DeltaToken* tokens) const {
    float a[kLanes] = {};
    float b[kLanes] = {};
    for (int64_t lane = 0; lane < count; ++lane) {
      a[lane] = inputs_.row(first + lane)[a_column_];
      b[lane] = inputs_.row(first + lane)[b_column_];
    }
    const Vec time_steps = softplus(load(a) + args_.decay_bias[head_]);
    const Vec decays = fast_exp2(time_steps * (args_.decay_rates[head_] * -kLog2E));
    const Vec betas = sigmoid(load(b));
    for (int64_t lane = 0; lane < count; ++lane) {
      tokens[lane].decay = decays[lane];
      tokens[lane].beta = betas[lane];
    }
  }

  // Applies the norm and the gate to what the scan wrote.
  void finish_token(int64_t index) const {
    float* out = result(index);
    rms_norm(out, args_.norm_weight, args_.value_size, args_.epsilon, out);
    gate_row({Gate::kSilu}, inputs_.row(index) + z_column_, out, args_.value_size, out);
  }

  const DeltaNetArguments& args_;
  const SequenceInputs& inputs_;
  const int64_t head_;
  // Where the head's inputs begin in a row of `x`.
  const int64_t query_column_;
  const int64_t key_column_;
  const int64_t value_column_;
  const int64_t z_column_;
  const int64_t b_column_;
  const int64_t a_column_;
};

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
    HeadTask(args, inputs, head).run(source);
  });
}

}  // namespace

EXPORT_KERNEL(delta_net)
