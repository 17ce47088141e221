// LoRA: adds to each row the product of its own adapter's two factors.
//
// Rows that share an adapter share its loads, but never a sum, so the batch changes no result.
#include "kernel.h"

struct LoraArguments {
  const void* down;  // [slots, max_rank, inputs], with both sizes padded with zeros
  const void* up;    // [slots, max_rank, outputs], likewise
  Format format;
  int64_t slots, max_rank, inputs, outputs;
  const int32_t* ranks;  // [slots]
  const float* x;        // [rows, inputs]
  const int32_t* row_slots;  // [rows]; -1 for none
  int64_t rows;
  float* out;  // [rows, out_width], of which the first `outputs` columns are ours
  int64_t out_width;
};

namespace {

constexpr int64_t kPadding = 16;  // LORA_RANK_PADDING in interface.py
constexpr int kRows = 4, kRanks = kRegisters / 8;

struct Group { int64_t slot, count, rows[kRows]; };

template <class T, int Rows>
[[gnu::flatten]] void add_ranks(const LoraArguments& a, const Group& group, int64_t first) {
  const int64_t inputs = a.inputs, outputs = a.outputs, at = group.slot * a.max_rank + first;
  const int64_t down_stride = round_up(inputs, kPadding), up_stride = round_up(outputs, kPadding);
  const T* down = static_cast<const T*>(a.down) + at * down_stride;
  const T* up = static_cast<const T*>(a.up) + at * up_stride;
  const float* x[Rows];
  float* out[Rows];
  unroll<Rows>([&](int row) {
    x[row] = a.x + group.rows[row] * inputs;
    out[row] = a.out + group.rows[row] * a.out_width;
  });

  Vec sums[Rows][kRanks] = {}, weights[kRanks];
  auto shrink = [&](int64_t i, int64_t count) {
    unroll<kRanks>([&](int r) {
      prefetch(down + (kRanks + r) * down_stride + i);
      weights[r] = load(down + r * down_stride + i);
    });
    unroll<Rows>([&](int row) {
      Vec terms = load(x[row] + i, count);
      unroll<kRanks>([&](int r) { sums[row][r] = multiply_add(terms, weights[r], sums[row][r]); });
    });
  };
  auto expand = [&](int64_t i, int64_t count) {
    unroll<kRanks>([&](int r) {
      prefetch(up + (kRanks + r) * up_stride + i);
      weights[r] = load(up + r * up_stride + i);
    });
    unroll<Rows>([&](int row) {
      Vec total = load(out[row] + i, count);
      unroll<kRanks>([&](int r) { total = multiply_add(sums[row][r], weights[r], total); });
      store(out[row] + i, total, count);
    });
  };
  auto along = [](int64_t size, auto body) {
    int64_t i = 0;
    for (; i + kLanes <= size; i += kLanes) body(i, kLanes);
    if (i < size) body(i, size - i);
  };
  along(inputs, shrink);
  unroll<Rows>([&](int row) {
    unroll<kRanks>([&](int r) { sums[row][r] = splat(sum_of(sums[row][r])); });
  });
  along(outputs, expand);
}

}  // namespace

void add_lora(Pool& pool, const LoraArguments& a) {
  Group* groups = pool.scratch.hold<Group>(a.rows);
  int64_t count = 0;
  for (int64_t slot = 0; slot < a.slots; ++slot)
    for (int64_t row = 0; a.ranks[slot] && row < a.rows; ++row) {
      if (a.row_slots[row] != slot) continue;
      if (!count || groups[count - 1].slot != slot || groups[count - 1].count == kRows)
        groups[count++] = {slot, 0, {}};
      groups[count - 1].rows[groups[count - 1].count++] = row;
    }
  if (!count) return;
  with_format(a.format, [&](auto zero) {
    pool.for_each(count, [&](int64_t i) {
      with_constant<kRows>(groups[i].count, [&](auto rows) {
        for (int64_t first = 0; first < a.ranks[groups[i].slot]; first += kRanks)
          add_ranks<decltype(zero), decltype(rows)::value>(a, groups[i], first);
      });
    });
  });
}
