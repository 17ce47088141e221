// Packs activations: converts them once to the form that a microkernel reads, and lays them out in
// tiles of a few rows. Any number of matrices can then be multiplied by them.
#pragma once

#include "panels.h"

// The activations that a result's rows are computed from.
struct InputRows {
  const float* values;  // [num_rows, inputs]
  int64_t num_rows;
  int64_t inputs;
  const int32_t* indices;  // The row of `values` for each row of the result. Null means the same.

  int64_t index_of(int64_t result_row) const { return indices ? indices[result_row] : result_row; }
};

// The inputs that a matrix's columns multiply.
struct Columns {
  int64_t count;
  const int32_t* input_order;  // As in Segment (linear.h).

  int64_t num_chunks() const { return ceil_div(count, kChunkInputs); }
};

// Consecutive rows of a result, and the packed activations that they are computed from.
template <class Microkernel>
struct RowTile {
  typename Microkernel::Chunk* chunks;  // [chunks of a row, num_rows]
  int64_t first_row;
  int64_t num_rows;
  Columns columns;
};

// The work of one task: some tiles, and the panels of a pair from the one in `first_half` on.
template <class Microkernel>
struct Task {
  const RowTile<Microkernel>* tiles;
  int64_t num_tiles;
  int64_t pair;
  int64_t first_half;
  // The next task's first panel, if it does not follow this task's in memory, as where the next
  // expert begins. Otherwise it is null.
  const char* next_panel;

  // Returns the address to prefetch `offset` bytes after the start of the task's first `panel`.
  const char* ahead(const char* panel, int64_t panel_bytes, int64_t offset) const {
    return next_panel && offset >= panel_bytes ? next_panel + offset - panel_bytes : panel + offset;
  }
};

// Most microkernels pack each chunk alone, with `pack_chunk`. One with kPacksWholeRows has
// `pack_row` instead, and its matrices have no input order.
template <class Microkernel, class = void>
inline constexpr bool kNeedsWholeRows = false;
template <class Microkernel>
inline constexpr bool kNeedsWholeRows<Microkernel, std::enable_if_t<Microkernel::kPacksWholeRows>> =
    true;

// The packed activations of one call. The caller adds ranges of rows, and then packs them all.
template <class Microkernel>
class PackedActivations {
 public:
  using Chunk = typename Microkernel::Chunk;

  // The tiles of one range of rows.
  struct Rows {
    const RowTile<Microkernel>* tiles;
    int64_t num_tiles;
    int64_t num_rows;
  };

  // The ranges may have `max_rows` rows in all.
  PackedActivations(ThreadPool& pool, const InputRows& x, int64_t max_rows)
      : pool_(pool), x_(x), tiles_(pool.scratch.allocate<RowTile<Microkernel>>(max_rows)) {}

  // Divides a range of the result's rows into tiles. It divides them evenly, because a last tile of
  // one row would take half as long as a full tile.
  Rows add_rows(int64_t first_row, int64_t num_rows, Columns columns) {
    const Rows rows{tiles_ + num_tiles_, ceil_div(num_rows, Microkernel::kTileRows), num_rows};
    for (int64_t tile = 0; tile < rows.num_tiles; ++tile) {
      const int64_t begin = tile * num_rows / rows.num_tiles;
      const int64_t tile_rows = (tile + 1) * num_rows / rows.num_tiles - begin;
      tiles_[num_tiles_++] = {nullptr, first_row + begin, tile_rows, columns};
    }
    if (!columns.input_order) num_rows_in_order_ += num_rows;
    return rows;
  }

  void pack() {
    // If several experts use each token, it is converted once, and its chunks are then copied.
    if constexpr (!kNeedsWholeRows<Microkernel>) {
      if (num_rows_in_order_ > x_.num_rows) convert_inputs();
    }
    int64_t num_chunks = 0;
    int64_t max_tile_chunks = 0;
    for (const auto* tile = tiles_; tile < tiles_ + num_tiles_; ++tile) {
      num_chunks += num_own_chunks(*tile);
      max_tile_chunks = std::max(max_tile_chunks, num_own_chunks(*tile));
    }
    Chunk* unused = pool_.scratch.allocate<Chunk>(num_chunks);
    for (auto* tile = tiles_; tile < tiles_ + num_tiles_; ++tile) {
      tile->chunks = is_converted_row(*tile) ? converted_row(tile->first_row) : unused;
      unused += num_own_chunks(*tile);
    }
    if (num_chunks > 0) fill_tiles(max_tile_chunks);
  }

 private:
  int64_t chunks_per_input_row() const { return ceil_div(x_.inputs, kChunkInputs); }

  void convert_inputs() {
    const int64_t num_chunks = chunks_per_input_row();
    converted_ = pool_.scratch.allocate<Chunk>(x_.num_rows * num_chunks);
    for_each_row(pool_, x_.num_rows, [&](int64_t row) {
      pack_row(x_.values + row * x_.inputs, 0, num_chunks, converted_ + row * num_chunks, 1);
    });
  }

  Chunk* converted_row(int64_t result_row) const {
    return converted_ + x_.index_of(result_row) * chunks_per_input_row();
  }

  // A tile of one row has the layout of a converted row, so it needs no copy.
  bool is_converted_row(const RowTile<Microkernel>& tile) const {
    return converted_ && !tile.columns.input_order && tile.num_rows == 1;
  }

  int64_t num_own_chunks(const RowTile<Microkernel>& tile) const {
    return is_converted_row(tile) ? 0 : tile.num_rows * tile.columns.num_chunks();
  }

  // A task is several small tiles, or some of a large tile's columns, so that even a single tile is
  // shared between the threads.
  void fill_tiles(int64_t max_tile_chunks) const {
    constexpr int64_t kChunksPerTask = 128;  // Less would not pay for a handover to another thread.
    const int64_t num_parts =
        kNeedsWholeRows<Microkernel> ? 1 : ceil_div(max_tile_chunks, kChunksPerTask);
    const int64_t tiles_per_task = std::max<int64_t>(1, kChunksPerTask / max_tile_chunks);
    pool_.parallel_for(ceil_div(num_tiles_, tiles_per_task) * num_parts, [&](int64_t task) {
      const int64_t first = task / num_parts * tiles_per_task;
      const int64_t part = task % num_parts;
      for (int64_t index = first; index < std::min(num_tiles_, first + tiles_per_task); ++index) {
        const RowTile<Microkernel>& tile = tiles_[index];
        if (is_converted_row(tile)) continue;
        const int64_t num_chunks = tile.columns.num_chunks();
        fill_tile(tile, part * num_chunks / num_parts, (part + 1) * num_chunks / num_parts);
      }
    });
  }

  // Fills each of a tile's rows from chunk `begin` up to `end`.
  void fill_tile(const RowTile<Microkernel> tile, int64_t begin, int64_t end) const {
    for (int64_t row = 0; row < tile.num_rows; ++row) {
      const float* values = x_.values + x_.index_of(tile.first_row + row) * x_.inputs;
      Chunk* to = tile.chunks + row;
      if constexpr (kNeedsWholeRows<Microkernel>) {
        Microkernel::pack_row(values, x_.inputs, to, tile.num_rows);
      } else if (tile.columns.input_order) {
        for (int64_t chunk = begin; chunk < end; ++chunk)
          pack_reordered(values, tile.columns, chunk, to[chunk * tile.num_rows]);
      } else if (converted_) {
        const Chunk* from = converted_row(tile.first_row + row);
        for (int64_t chunk = begin; chunk < end; ++chunk) to[chunk * tile.num_rows] = from[chunk];
      } else {
        pack_row(values, begin, end, to, tile.num_rows);
      }
    }
  }

  // Packs each chunk of a row from `begin` up to `end` into `to[chunk * stride]`.
  [[gnu::flatten, gnu::noinline]] void pack_row(const float* values, int64_t begin, int64_t end,
                                                Chunk* to, int64_t stride) const {
    const int64_t inputs = x_.inputs;
    for (int64_t chunk = begin; chunk < end; ++chunk) {
      const float* from = values + chunk * kChunkInputs;
      const int64_t count = inputs - chunk * kChunkInputs;
      // A task reads short runs of many rows, which the hardware prefetcher is slow to follow.
      prefetch(from + inputs);
      prefetch(from + inputs + kChunkInputs / 2);
      // The usual case passes a constant count, so that it needs no test for the end of the row.
      if (count >= kChunkInputs) {
        Microkernel::pack_chunk(from, kChunkInputs, to[chunk * stride]);
      } else {
        Microkernel::pack_chunk(from, count, to[chunk * stride]);
      }
    }
  }

  static void pack_reordered(const float* values, Columns columns, int64_t chunk, Chunk& to) {
    const int32_t* order = columns.input_order + chunk * kChunkInputs;
    const int64_t count = std::min(kChunkInputs, columns.count - chunk * kChunkInputs);
    float gathered[kChunkInputs] = {};
    for (int64_t i = 0; i < count; ++i) gathered[i] = order[i] < 0 ? 0 : values[order[i]];
    Microkernel::pack_chunk(gathered, kChunkInputs, to);
  }

  ThreadPool& pool_;
  const InputRows x_;
  RowTile<Microkernel>* const tiles_;
  int64_t num_tiles_ = 0;
  int64_t num_rows_in_order_ = 0;  // The rows of the ranges that have no input order.
  Chunk* converted_ = nullptr;     // [rows of `x_`, chunks], if the tiles are copied from it.
};
