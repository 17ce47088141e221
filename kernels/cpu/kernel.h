// What several kernels share: a parallel loop over rows, RMSNorm and the activations.
//
// Every kernel is `void name(ThreadPool&, const Arguments&)`, as arguments.h describes. Activations
// are contiguous rows of float. kernels/interface.py specifies what each kernel computes.
#pragma once

#include <cmath>

#include "arguments.h"
#include "tile.h"

// all_reduce throws this when another rank has exited. Python sees it as RankLostError.
struct RankLost {};

// Runs `body(row)` for every row, in parallel. A task has several rows, because one row is too
// little work to pay for handing it to another thread.
template <class Body>
void for_each_row(ThreadPool& pool, int64_t rows, Body body) {
  constexpr int64_t kRowsPerTask = 4;
  pool.parallel_for(ceil_div(rows, kRowsPerTask), [&](int64_t task) {
    for (int64_t row = task * kRowsPerTask; row < std::min(rows, (task + 1) * kRowsPerTask); ++row)
      body(row);
  });
}

// Computes out = x / rms(x) * weight. All three are [size], and `out` may be `x`.
inline void rms_norm(const float* x, const float* weight, int64_t size, float epsilon, float* out) {
  Vec squares{};
  for (int64_t i = 0; i < size; i += kLanes) {
    Vec v = load(x + i, size - i);
    squares = multiply_add(v, v, squares);
  }
  float scale = 1 / std::sqrt(reduce_sum(squares) / size + epsilon);
  for (int64_t i = 0; i < size; i += kLanes)
    store(out + i, load(x + i, size - i) * scale * load(weight + i, size - i), size - i);
}

// Returns the sum of (x - center)^2 over `x` [size]. Four partial sums hide the latency of adding.
inline float sum_of_squares(const float* x, int64_t size, float center = 0) {
  Vec sums[4] = {};
  for (int64_t first = 0; first < size; first += 4 * kLanes)
    unroll<4>([&](int v) {
      const int64_t i = first + v * kLanes;
      const Vec deviation = load(x + i, size - i, /*padding*/ center) - center;
      sums[v] = multiply_add(deviation, deviation, sums[v]);
    });
  return reduce_sum((sums[0] + sums[1]) + (sums[2] + sums[3]));
}

inline Vec sigmoid(Vec x) { return 1.f / (1.f + fast_exp2(x * -kLog2E)); }

// Returns cap * tanh(x / cap), where tanh(z) = 1 - 2 / (1 + e^(2z)).
inline Vec soft_capped(Vec x, float cap) {
  return (1.f - 2.f / (1.f + fast_exp2(x * (2 * kLog2E / cap)))) * cap;
}

// The values match _GATE_CODES in backend.py.
enum class Gate : int64_t { kNone, kSilu, kGeluTanh, kSigmoid, kClampedSwiGlu };

// How a gate weighs its value. The two numbers are those of ClampedSwiGLU in layer_types.py.
struct Activation {
  Gate gate;
  double alpha = 0;
  double limit = 0;
  FIELDS(gate, alpha, limit)
};

// Returns x * sigmoid(sigmoid_input).
inline Vec times_sigmoid(Vec x, Vec sigmoid_input) {
  return x / (1.f + fast_exp2(sigmoid_input * -kLog2E));
}

inline Vec silu(Vec x) { return times_sigmoid(x, x); }

// 1 + tanh(z) = 2 sigmoid(2z), so GELU's tanh approximation is x times the sigmoid of this.
inline Vec gelu_tanh_logit(Vec x) { return 1.5957691216f * (x + 0.044715f * x * x * x); }
inline Vec gelu_tanh(Vec x) { return times_sigmoid(x, gelu_tanh_logit(x)); }

// A comparison with NaN is false, so a NaN stays.
inline Vec relu(Vec x) { return x < 0.f ? Vec{} : x; }

// Returns x * P(x), where P is the normal distribution function. That is relu(x) - |x| * P(-|x|).
// The polynomial is a minimax fit of log2 P(-|x|), which leaves the result an error near 1e-7.
inline Vec gelu(Vec x) {
  Vec magnitude = Vec(Words(x) & 0x7fffffff);
  magnitude = magnitude < 6.f ? magnitude : splat(6);
  Vec log_tail = splat(2.79812878e-5f);
  for (float coefficient :
       {-7.22887985e-4f, 7.92236174e-3f, -5.31561402e-2f, -0.458971018f, -1.1511338f, -1.f})
    log_tail = multiply_add(log_tail, magnitude, splat(coefficient));
  return multiply_add(-magnitude, exp2_in_range(log_tail), relu(x));
}

// PointwiseActivation in layer_types.py. The values match _POINTWISE_CODES in backend.py.
enum class Pointwise : int64_t { kNone, kGelu, kGeluTanh, kRelu, kSilu, kTanh, kSigmoid };

// Calls `body` with the function from Vec to Vec, so that a loop in `body` has no branch for it.
template <class Body>
inline void dispatch_pointwise(Pointwise function, Body body) {
  switch (function) {
    case Pointwise::kNone: return body([](Vec x) { return x; });
    case Pointwise::kGelu: return body([](Vec x) { return gelu(x); });
    case Pointwise::kGeluTanh: return body([](Vec x) { return gelu_tanh(x); });
    case Pointwise::kRelu: return body([](Vec x) { return relu(x); });
    case Pointwise::kSilu: return body([](Vec x) { return silu(x); });
    case Pointwise::kTanh: return body([](Vec x) { return soft_capped(x, 1); });
    case Pointwise::kSigmoid: return body([](Vec x) { return sigmoid(x); });
  }
}

// Returns activation(gate) * up. `act_and_mul` and the fused epilogue of `linear` both call this,
// so a row has the same bits whether or not an adapter in its batch keeps the two apart.
inline Vec gated(const Activation& activation, Vec gate, Vec up) {
  Vec sigmoid_input = gate;
  if (activation.gate == Gate::kGeluTanh) {
    sigmoid_input = gelu_tanh_logit(gate);
  } else if (activation.gate == Gate::kSigmoid) {
    gate = splat(1);
  } else if (activation.gate == Gate::kClampedSwiGlu) {
    // A comparison with NaN is false, so a NaN stays.
    const Vec limit = splat(activation.limit);
    gate = gate > limit ? limit : gate;
    up = up > limit ? limit : up;
    up = (up < -limit ? -limit : up) + 1.f;
    sigmoid_input = gate * float(activation.alpha);
  }
  return times_sigmoid(gate, sigmoid_input) * up;
}

// Applies `gated` to one row. `gates`, `ups` and `out` are all [size].
inline void gate_row(const Activation activation, const float* gates, const float* ups,
                     int64_t size, float* out) {
  for (int64_t i = 0; i < size; i += kLanes)
    store(out + i, gated(activation, load(gates + i, size - i), load(ups + i, size - i)), size - i);
}

// Applies `gated` to `gate_up` [rows, 2 * size], whose gates come first. `out` is [rows, size].
inline void gate_rows(ThreadPool& pool, const Activation& activation, const float* gate_up,
                      int64_t rows, int64_t size, float* out) {
  for_each_row(pool, rows, [&](int64_t row) {
    const float* gates = gate_up + row * 2 * size;
    gate_row(activation, gates, gates + size, size, out + row * size);
  });
}
