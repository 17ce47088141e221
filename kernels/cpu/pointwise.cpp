// The kernels that treat each row alone: residual + RMSNorm, the gated activation, and masks.
#include "kernel.h"

struct NormArguments {
  const float* update;  // [rows, size], or null
  float* residual;      // [rows, size]
  const float* weight;  // [size]
  double epsilon;
  int64_t rows, size;
  float* out;  // [rows, size]
};

struct GateArguments {
  const float* gate_up;  // [rows, 2 * size]
  int64_t is_gelu;       // else SiLU
  int64_t rows, size;
  float* out;  // [rows, size]
};

struct MaskArguments {
  float* logits;  // [any, width]
  int64_t width;
  const int64_t* rows;  // [count]
  int64_t count;
  const uint8_t* allowed;  // [count, ceil(width / 8)]
};

void add_rms_norm(Pool& pool, const NormArguments& a) {
  for_each_row(pool, a.rows, [&](int64_t row) {
    const int64_t start = row * a.size, end = start + a.size;
    if (a.update)
      for (int64_t i = start; i < end; ++i) a.residual[i] += a.update[i];
    rms_norm(a.residual + start, a.weight, a.size, a.epsilon, a.out + start);
  });
}

void gated(Pool& pool, const GateArguments& a) {
  for_each_row(pool, a.rows, [&, size = a.size](int64_t row) {
    const float *gates = a.gate_up + row * 2 * size, *ups = gates + size;
    float* out = a.out + row * size;
    for (int64_t i = 0; i < size; i += kLanes) {
      Vec gate = load(gates + i, size - i), up = load(ups + i, size - i);
      // GELU's tanh form is SiLU with another argument for the sigmoid.
      Vec argument = a.is_gelu ? 1.5957691216f * (gate + 0.044715f * gate * gate * gate) : gate;
      store(out + i, gate / (1.f + power_of_two(argument * -kLog2E)) * up, size - i);
    }
  });
}

void mask(Pool& pool, const MaskArguments& a) {
  for_each_row(pool, a.count, [&, width = a.width](int64_t index) {
    float* logits = a.logits + a.rows[index] * width;
    const uint8_t* allowed = a.allowed + index * ceil_div(width, 8);
    const Ints lanes = lane_indices();
    for (int64_t i = 0; i < width; i += kLanes) {
      int32_t bits = allowed[i / 8] >> i % 8;
      if (kLanes > 8 && i + 8 < width) bits |= allowed[i / 8 + 1] << 8;
      const Ints is_allowed = ((bits - Ints{}) >> lanes & 1) != 0;
      store(logits + i, is_allowed ? load(logits + i, width - i) : splat(-kInfinity), width - i);
    }
  });
}
