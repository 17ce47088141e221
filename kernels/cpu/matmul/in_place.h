// Reads a matrix whose format (formats.h) a microkernel can multiply by as it is stored.
#pragma once

#include "activations.h"
#include "epilogues.h"
#include "formats.h"

// Each tile of a task runs down the whole length of the panels, with its sums in registers.
template <class Format>
struct InPlace {
  using Microkernel = typename Format::Microkernel;
  using Value = typename Format::Value;

  static void pack_row(const PackedMatrix& matrix, int64_t padded_output, const Value* row) {
    for (int64_t first = 0; first < matrix.inputs; first += kChunkInputs) {
      char* chunk = matrix.chunk<Format>(padded_output, first);
      const int64_t count = std::min(kChunkInputs, matrix.inputs - first);
      for (int64_t i = 0; i < count; ++i)
        Format::put(chunk, i, padded_output % kPanelOutputs, row[first + i]);
    }
  }

  static void read_row(const PackedMatrix& matrix, int64_t padded_output, float* out) {
    for (int64_t i = 0; i < matrix.inputs; i += kLanes) {
      const char* chunk = matrix.chunk<Format>(padded_output, i);
      Value gathered[kLanes];
      for (int lane = 0; lane < kLanes; ++lane)
        gathered[lane] = Format::get(chunk, i % kChunkInputs + lane, padded_output % kPanelOutputs);
      float scale = 1;
      if (matrix.scales)
        scale = matrix.first_scale(padded_output)[i / matrix.group_size * kPanelOutputs];
      store(out + i, load(gathered) * scale, matrix.inputs - i);
    }
  }

  template <int Panels, class Epilogue>
  static void multiply(const PackedMatrix& matrix, const Task<Microkernel> task,
                       const Epilogue epilogue) {
    constexpr int kTaskVectors = Panels * kPanelOutputs / kLanes;
    const auto [tiles, num_tiles, pair, first_half, next_panel] = task;
    const Strip<Format> panels(matrix, (first_half * matrix.num_pairs() + pair) * kPanelOutputs);
    const int64_t num_strips =
        kTaskVectors / Microkernel::max_vectors(tiles[0].num_rows, kTaskVectors);
    Prefetcher prefetcher = plan_prefetches(task, panels, Panels, num_tiles * num_strips);

    alignas(64) RowSums sums[Microkernel::kTileRows];
    for (const RowTile<Microkernel>* tile = tiles; tile < tiles + num_tiles; ++tile) {
      const TilePlace place{tile->first_row, tile->num_rows, pair, first_half, first_half + Panels};
      epilogue.prefetch_results(matrix, place);
      dispatch_constant<Microkernel::kTileRows>(tile->num_rows, [&](auto rows) {
        constexpr int kRows = decltype(rows)::value;
        constexpr int kVectors = Microkernel::max_vectors(kRows, kTaskVectors);
        for (int v = 0; v < kTaskVectors; v += kVectors) {
          float* out = sums[0] + task.first_half * kPanelOutputs + v * kLanes;
          Microkernel::template multiply<Format, kRows, kVectors>(tile->chunks, panels, v,
                                                                  prefetcher, out);
        }
      });
      epilogue.finish(matrix, place, sums);
    }
  }

 private:
  // A single pass over the panels prefetches just ahead of itself. If there are several passes,
  // each prefetches a part of the next task's panels, so that memory stays busy while they read
  // these from the cache.
  static Prefetcher plan_prefetches(const Task<Microkernel>& task, const Strip<Format>& panels,
                                    int num_panels, int64_t num_passes) {
    const int64_t panel_bytes = panels.num_chunks * Format::kChunkBytes;
    const int64_t bytes_per_chunk = ceil_div(Format::kChunkBytes, num_passes);
    const int64_t steps = Microkernel::prefetch_steps(bytes_per_chunk);
    const int64_t distance = num_passes == 1 ? Isa::kPrefetchBytes : panel_bytes;
    return {task.ahead(panels.weights, panel_bytes, distance),
            num_panels == 2 ? panels.half_bytes : 0, ceil_div(bytes_per_chunk, steps), steps};
  }
};
