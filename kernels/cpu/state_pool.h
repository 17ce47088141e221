// Finds the rows of a layer's recurrent states in the pool of cache blocks.
#pragma once

#include "kernel.h"

constexpr int32_t kNoState = -1;  // This is NO_STATE in batch.py.

// It mirrors LayerStates (layer_types.py) and the tables of StateBatch (batch.py).
struct StatePool {
  float* pool;
  int64_t block_stride;  // In floats.
  int64_t rows_per_block;
  int64_t row_size;
  int64_t first_row;
  const int32_t* tables;  // [states, table_width]
  int64_t table_width;
  FIELDS(pool, block_stride, rows_per_block, row_size, first_row, tables, table_width)

  // Visits `count` floats of the layer's part of a state, from float number `first` on. It calls
  // `body(floats, done, length)` for each run within a block, with `done` floats before that run.
  template <class Body>
  void for_each_run(int32_t state, int64_t first, int64_t count, Body body) const {
    const int64_t block_floats = rows_per_block * row_size;
    const int64_t start = first_row * row_size + first;
    const int32_t* block = tables + state * table_width + start / block_floats;
    int64_t offset = start % block_floats;
    for (int64_t done = 0; done < count; ++block) {
      const int64_t length = std::min(count - done, block_floats - offset);
      body(pool + *block * block_stride + offset, done, length);
      done += length;
      offset = 0;
    }
  }

  // Writes the addresses of `count` rows, from the layer's row `first` on, to `rows`.
  void find_rows(int32_t state, int64_t first, int64_t count, float** rows) const {
    const int64_t size = row_size;
    for_each_run(state, first * size, count * size, [&](float* floats, int64_t, int64_t length) {
      for (int64_t i = 0; i < length; i += size) *rows++ = floats + i;
    });
  }
};
