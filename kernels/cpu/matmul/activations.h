// Packs activations: converts them once to the form that a microkernel reads, and lays them out in
// tiles of a few rows. Any number of matrices can then be multiplied by them.
#pragma once

#include "panels.h"

// Consecutive rows of a result, and the packed activations that they are computed from.
template <class Microkernel>
struct RowTile {
  typename Microkernel::Chunk* chunks;  // [chunks of a row, num_rows]
  int64_t first_row;
  int64_t num_rows;
};

// The work of one task: some tiles, and the panels of a pair from the one in `first_half` on.
template <class Microkernel>
struct Task {
  const RowTile<Microkernel>* tiles;
  int64_t num_tiles;
  int64_t pair;
  int64_t first_half;
};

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
  PackedActivations(ThreadPool& pool, int64_t max_rows, int64_t inputs)
      : pool_(pool),
        inputs_(inputs),
        num_chunks_(ceil_div(inputs, kChunkInputs)),
        tiles_(pool.scratch.allocate<RowTile<Microkernel>>(max_rows)),
        unused_chunks_(pool.scratch.allocate<Chunk>(max_rows * num_chunks_)) {}

  // Divides a range of the result's rows into tiles. It divides them evenly, because a last tile of
  // one row would take half as long as a full tile.
  Rows add_rows(int64_t first_row, int64_t num_rows) {
    const Rows rows{tiles_ + num_tiles_, ceil_div(num_rows, Microkernel::kTileRows), num_rows};
    for (int64_t tile = 0; tile < rows.num_tiles; ++tile) {
      const int64_t begin = tile * num_rows / rows.num_tiles;
      const int64_t tile_rows = (tile + 1) * num_rows / rows.num_tiles - begin;
      tiles_[num_tiles_++] = {unused_chunks_, first_row + begin, tile_rows};
      unused_chunks_ += tile_rows * num_chunks_;
      max_tile_rows_ = std::max(max_tile_rows_, tile_rows);
    }
    num_rows_ += num_rows;
    return rows;
  }

  // Packs each row of the result from the same row of `x` [rows, inputs].
  void pack(const float* x) const {
    fill_tiles([&](int64_t row, int64_t chunk, Chunk& to) { pack_chunk(x, row, chunk, to); });
  }

  // Packs row r of the result from row `x_rows[r]` of `x` [num_x_rows, inputs]. If several experts
  // use each row of `x`, it is converted once, and its packed chunks are then copied.
  void pack_gathered(const float* x, int64_t num_x_rows, const int64_t* x_rows) const {
    if (num_rows_ <= num_x_rows) {
      return fill_tiles(
          [&](int64_t row, int64_t chunk, Chunk& to) { pack_chunk(x, x_rows[row], chunk, to); });
    }
    Chunk* converted = pool_.scratch.allocate<Chunk>(num_x_rows * num_chunks_);
    for_each_row(pool_, num_x_rows, [&](int64_t row) {
      for (int64_t chunk = 0; chunk < num_chunks_; ++chunk)
        pack_chunk(x, row, chunk, converted[row * num_chunks_ + chunk]);
    });
    fill_tiles([&](int64_t row, int64_t chunk, Chunk& to) {
      to = converted[x_rows[row] * num_chunks_ + chunk];
    });
  }

 private:
  void pack_chunk(const float* x, int64_t row, int64_t chunk, Chunk& to) const {
    const float* from = x + row * inputs_ + chunk * kChunkInputs;
    const int64_t count = inputs_ - chunk * kChunkInputs;
    // A task reads short runs of many rows, which the hardware prefetcher is slow to follow.
    prefetch(from + inputs_);
    prefetch(from + inputs_ + kChunkInputs / 2);
    // The usual case passes a constant count, so that it needs no test for the end of the row.
    if (count >= kChunkInputs) return Microkernel::pack_chunk(from, kChunkInputs, to);
    Microkernel::pack_chunk(from, count, to);
  }

  // Calls `fill(row, chunk, to)` for every chunk of every tile, in parallel. A task is some of a
  // tile's columns, so that even a single tile is shared between the threads.
  template <class Fill>
  void fill_tiles(Fill fill) const {
    constexpr int64_t kChunksPerTask = 128;  // Less would not pay for a handover to another thread.
    const int64_t tasks_per_tile = ceil_div(max_tile_rows_ * num_chunks_, kChunksPerTask);
    pool_.parallel_for(num_tiles_ * tasks_per_tile, [&](int64_t task) __attribute__((flatten)) {
      const RowTile<Microkernel> tile = tiles_[task / tasks_per_tile];
      const int64_t part = task % tasks_per_tile;
      const int64_t begin = part * num_chunks_ / tasks_per_tile;
      const int64_t end = (part + 1) * num_chunks_ / tasks_per_tile;
      for (int64_t row = 0; row < tile.num_rows; ++row)
        for (int64_t chunk = begin; chunk < end; ++chunk)
          fill(tile.first_row + row, chunk, tile.chunks[chunk * tile.num_rows + row]);
    });
  }

  ThreadPool& pool_;
  const int64_t inputs_;
  const int64_t num_chunks_;  // In one row.
  RowTile<Microkernel>* const tiles_;
  Chunk* unused_chunks_;
  int64_t num_rows_ = 0;
  int64_t num_tiles_ = 0;
  int64_t max_tile_rows_ = 0;
};
