// Multi-adapter LoRA: computes out += x @ down.T @ up, where each row uses its own adapter.
//
// Rows are gathered into small groups with the same adapter, and each group is a task. A task takes
// a few LoRA ranks at a time: it shrinks the rows to those ranks, and at once expands them into
// `out`. The rows of a group share the loads of the weights but never a sum, so a row's result does
// not depend on the batch.
#include "kernel.h"

// The arguments of `add_lora`. The weights mirror LoraWeights in kernels/matrices.py.
struct LoraArguments {
  const void* down;  // [num_slots, max_lora_rank, padded inputs]
  const void* up;    // [num_slots, max_lora_rank, padded outputs]
  DType dtype;
  int64_t num_slots;
  int64_t max_lora_rank;
  int64_t inputs;
  int64_t outputs;
  const int32_t* lora_ranks;  // [num_slots]
  const float* x;             // [rows, inputs]
  const int32_t* row_slots;   // [rows]: each row's adapter slot, or -1 for the base model.
  int64_t rows;
  float* out;  // [rows, out_width]. The update goes to `outputs` columns from `first_column` on.
  int64_t out_width;
  int64_t first_column;
  FIELDS(down, up, dtype, num_slots, max_lora_rank, inputs, outputs, lora_ranks, x, row_slots, rows,
         out, out_width, first_column)
};

namespace {

// The weights' LoRA ranks, inputs and outputs are padded with zeros to a multiple of this. It is
// LORA_RANK_PADDING in kernels/matrices.py.
constexpr int64_t kPadding = 16;
constexpr int kGroupRows = 4;
constexpr int kLoraRanksPerPass = Isa::kRegisters / 8;

// Up to kGroupRows rows that use the same adapter.
struct RowGroup {
  int64_t slot;
  int64_t num_rows;
  int64_t rows[kGroupRows];
};

// Adds to the group's rows the part of their update that comes from kLoraRanksPerPass LoRA ranks.
template <class T, int Rows>
[[gnu::flatten]] void shrink_and_expand(const LoraArguments& args, const RowGroup& group,
                                        int64_t first_lora_rank) {
  const int64_t inputs = args.inputs;
  const int64_t outputs = args.outputs;
  const int64_t first_weight_row = group.slot * args.max_lora_rank + first_lora_rank;
  const int64_t down_stride = round_up(inputs, kPadding);
  const int64_t up_stride = round_up(outputs, kPadding);
  const T* down = static_cast<const T*>(args.down) + first_weight_row * down_stride;
  const T* up = static_cast<const T*>(args.up) + first_weight_row * up_stride;
  const float* x[Rows];
  float* out[Rows];
  unroll<Rows>([&](int row) {
    x[row] = args.x + group.rows[row] * inputs;
    out[row] = args.out + group.rows[row] * args.out_width + args.first_column;
  });

  // Below, `r` counts this pass's LoRA ranks. Both loops prefetch the next pass's weights.
  Vec shrunk[Rows][kLoraRanksPerPass] = {};  // x @ down.T
  Vec weights[kLoraRanksPerPass];
  auto shrink = [&](int64_t i, int64_t count) {
    unroll<kLoraRanksPerPass>([&](int r) {
      prefetch(down + (kLoraRanksPerPass + r) * down_stride + i);
      weights[r] = load(down + r * down_stride + i);
    });
    unroll<Rows>([&](int row) {
      Vec activations = load(x[row] + i, count);
      unroll<kLoraRanksPerPass>(
          [&](int r) { shrunk[row][r] = multiply_add(activations, weights[r], shrunk[row][r]); });
    });
  };
  auto expand = [&](int64_t i, int64_t count) {
    unroll<kLoraRanksPerPass>([&](int r) {
      prefetch(up + (kLoraRanksPerPass + r) * up_stride + i);
      weights[r] = load(up + r * up_stride + i);
    });
    unroll<Rows>([&](int row) {
      Vec total = load(out[row] + i, count);
      unroll<kLoraRanksPerPass>(
          [&](int r) { total = multiply_add(shrunk[row][r], weights[r], total); });
      store(out[row] + i, total, count);
    });
  };
  // Calls `body(offset, count)` for each vector of a row. Only the last may have under kLanes.
  auto for_each_vector = [](int64_t size, auto body) {
    int64_t i = 0;
    for (; i + kLanes <= size; i += kLanes) body(i, kLanes);
    if (i < size) body(i, size - i);
  };

  for_each_vector(inputs, shrink);
  // Each lane holds a partial sum, and `expand` needs the whole sum in every lane.
  unroll<Rows>([&](int row) {
    unroll<kLoraRanksPerPass>([&](int r) { shrunk[row][r] = splat(reduce_sum(shrunk[row][r])); });
  });
  for_each_vector(outputs, expand);
}

void add_lora(ThreadPool& pool, const LoraArguments& args) {
  RowGroup* groups = pool.scratch.allocate<RowGroup>(args.rows);
  int64_t num_groups = 0;
  for (int64_t slot = 0; slot < args.num_slots; ++slot) {
    // A slot whose LoRA rank is 0 does not target this projection, and gets no groups.
    for (int64_t row = 0; args.lora_ranks[slot] != 0 && row < args.rows; ++row) {
      if (args.row_slots[row] != slot) continue;
      // The row starts a new group unless the last group is of this slot and has room.
      if (num_groups == 0 || groups[num_groups - 1].slot != slot ||
          groups[num_groups - 1].num_rows == kGroupRows)
        groups[num_groups++] = {slot, 0, {}};
      RowGroup& group = groups[num_groups - 1];
      group.rows[group.num_rows++] = row;
    }
  }
  if (num_groups == 0) return;

  dispatch_float_dtype(args.dtype, [&](auto zero) {
    pool.parallel_for(num_groups, [&](int64_t i) {
      dispatch_constant<kGroupRows>(groups[i].num_rows, [&](auto rows) {
        for (int64_t first = 0; first < args.lora_ranks[groups[i].slot]; first += kLoraRanksPerPass)
          shrink_and_expand<decltype(zero), decltype(rows)::value>(args, groups[i], first);
      });
    });
  });
}

}  // namespace

EXPORT_KERNEL(add_lora)
