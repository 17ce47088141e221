// Reads a matrix in a block format (blocks.h).
#pragma once

#include "activations.h"
#include "blocks.h"
#include "epilogues.h"

// A task unpacks one block of each panel into the L1 cache, and multiplies all its tiles by that.
// A task with a single row decodes integer codes in registers instead. Both paths do the same
// arithmetic, so a row has the same bits in either.
template <class Format>
struct ByBlocks {
  using Microkernel = typename Format::Microkernel;
  using Block = typename Microkernel::Block;
  using Value = uint8_t;

  static void pack_row(const PackedMatrix& matrix, int64_t padded_output, const Value* row) {
    const BlockLayout& layout = matrix.blocks;
    char* chunk = panel_of(matrix, padded_output);
    for (int64_t first = 0; first < matrix.inputs; first += kChunkInputs) {
      if (first % kBlockInputs == 0) chunk += layout.factor_bytes;
      const Value* codes = row + first;
      Value padded[kChunkInputs] = {};
      if (matrix.inputs - first < kChunkInputs) {
        std::copy(codes, row + matrix.inputs, padded);
        codes = padded;
      }
      Format::pack_chunk(layout, codes, padded_output % kPanelOutputs, chunk);
      chunk += layout.bits * kPlaneBytes;
    }
  }

  static void read_row(const PackedMatrix& matrix, int64_t padded_output, float* out) {
    const char* panel = panel_of(matrix, padded_output);
    const int64_t group_size = kBlockInputs / groups_per_block(matrix);
    Block block;
    for (int64_t first = 0; first < matrix.inputs; first += kBlockInputs) {
      const int64_t count = std::min(kBlockInputs, matrix.inputs - first);
      const char* stored = panel + first / kBlockInputs * block_bytes(matrix);
      unpack(matrix, stored, ceil_div(count, kChunkInputs), block);
      for (int64_t i = 0; i < count; ++i)
        out[first + i] = block.value(i, i / group_size, padded_output % kPanelOutputs);
    }
  }

  template <int Panels, class Epilogue>
  static void multiply(const PackedMatrix& matrix, const Task<Microkernel> task,
                       const Epilogue epilogue) {
    const int64_t num_rounds = ceil_div(task.num_tiles, kMaxTiles);
    for (int64_t round = 0; round < num_rounds; ++round) {
      const int64_t begin = round * task.num_tiles / num_rounds;
      const int64_t end = (round + 1) * task.num_tiles / num_rounds;
      const Task<Microkernel> part{task.tiles + begin, end - begin, task.pair, task.first_half,
                                   task.next_panel};
      alignas(64) RowSums sums[kMaxTiles * Microkernel::kTileRows];
      const int64_t first_row = part.tiles[0].first_row;
      const int64_t num_rows =
          task.tiles[end - 1].first_row + task.tiles[end - 1].num_rows - first_row;
      const TilePlace place{first_row, num_rows, task.pair, task.first_half,
                            task.first_half + Panels};
      epilogue.prefetch_results(matrix, place);
      std::memset(sums, 0, num_rows * sizeof(RowSums));
      accumulate<Panels>(matrix, part, sums);
      epilogue.finish(matrix, place, sums);
    }
  }

 private:
  // The sums of this many tiles are kept at once. A task with more unpacks its panels again.
  static constexpr int64_t kMaxTiles = 192 / Microkernel::kTileRows;

  // A block is prefetched while an earlier one is multiplied, so this is about the size of a block.
  static constexpr int64_t kPrefetchBytes = 4096;

  // Adds the products of the task's tiles to `sums`, which has a row for each of their rows.
  template <int Panels>
  [[gnu::noinline]] static void accumulate(const PackedMatrix& matrix, const Task<Microkernel> task,
                                           RowSums* sums) {
    const int64_t first_output = (task.first_half * matrix.num_pairs() + task.pair) * kPanelOutputs;
    const char* const first_panel = panel_of(matrix, first_output);
    float* out = sums[0] + task.first_half * kPanelOutputs;
    if constexpr (Format::kHasRowKernel) {
      if (task.num_tiles == 1 && task.tiles->num_rows == 1)
        return accumulate_row(matrix, task, first_panel, Panels, out);
    }

    constexpr int kTaskVectors = Panels * kPanelOutputs / kLanes;
    const int64_t num_strips =
        kTaskVectors / Microkernel::max_vectors(task.tiles->num_rows, kTaskVectors);
    Prefetcher prefetcher = plan_prefetches(matrix, Panels, task.num_tiles * num_strips);
    Block blocks[Panels];
    const char* stored = first_panel;
    for (int64_t first = 0; first < matrix.num_chunks(); first += kBlockChunks) {
      const int64_t num_chunks = std::min<int64_t>(kBlockChunks, matrix.num_chunks() - first);
      for (int panel = 0; panel < Panels; ++panel)
        unpack(matrix, stored + panel * prefetcher.half_bytes, num_chunks, blocks[panel]);
      prefetcher.address =
          task.ahead(first_panel, panel_bytes(matrix), stored - first_panel + kPrefetchBytes);
      float* tile_out = out;
      for (const auto* tile = task.tiles; tile < task.tiles + task.num_tiles; ++tile) {
        dispatch_constant<Microkernel::kTileRows>(tile->num_rows, [&](auto rows) {
          constexpr int kRows = decltype(rows)::value;
          constexpr int kVectors = Microkernel::max_vectors(kRows, kTaskVectors);
          for (int v = 0; v < kTaskVectors; v += kVectors) {
            const BlockStrip<Block> strip{blocks + v * kLanes / kPanelOutputs,
                                          v * kLanes % kPanelOutputs, num_chunks};
            Microkernel::template accumulate<kRows, kVectors>(
                matrix, tile->chunks + first * kRows, strip, prefetcher, tile_out + v * kLanes);
          }
        });
        tile_out += tile->num_rows * kPairOutputs;
      }
      stored += block_bytes(matrix);
    }
  }

  // Adds the products of one row and `first_panel`, or the pair that starts there.
  [[gnu::noinline]] static void accumulate_row(const PackedMatrix& matrix,
                                               const Task<Microkernel>& task,
                                               const char* first_panel, int num_panels,
                                               float* out) {
    const auto* x = task.tiles->chunks;
    const int64_t length = panel_bytes(matrix);
    const int64_t half_bytes = matrix.num_pairs() * length;
    const int64_t total_chunks = matrix.num_chunks();
    const int64_t stride = block_bytes(matrix);
    Block block;
    const char* stored = first_panel;
    for (int64_t first = 0; first < total_chunks; first += kBlockChunks, stored += stride) {
      const BlockStrip<Block> strip{&block, 0,
                                    std::min<int64_t>(kBlockChunks, total_chunks - first)};
      const char* ahead = task.ahead(first_panel, length, stored - first_panel + kPrefetchBytes);
      for (int panel = 0; panel < num_panels; ++panel) {
        const char* factors = stored + panel * half_bytes;
        Format::unpack_factors(matrix, factors, block);
        const auto* codes = reinterpret_cast<const uint32_t*>(factors + matrix.blocks.factor_bytes);
        Prefetcher prefetcher{ahead + panel * half_bytes, 0, stride / kBlockChunks, 1};
        Microkernel::accumulate_row(matrix, x + first, strip, codes, prefetcher,
                                    out + panel * kPanelOutputs);
      }
    }
  }

  static void unpack(const PackedMatrix& matrix, const char* stored, int64_t num_chunks,
                     Block& to) {
    Format::unpack_factors(matrix, stored, to);
    Format::unpack_codes(matrix, stored + matrix.blocks.factor_bytes, num_chunks, to);
  }

  // The passes over a block together prefetch a later one, at an even pace.
  static Prefetcher plan_prefetches(const PackedMatrix& matrix, int num_panels,
                                    int64_t num_passes) {
    const int64_t bytes_per_chunk = ceil_div(block_bytes(matrix), kBlockChunks * num_passes);
    const int64_t steps = ceil_div(bytes_per_chunk, kCacheLineBytes);
    const int64_t half_bytes = matrix.num_pairs() * panel_bytes(matrix);
    return {nullptr, num_panels == 2 ? half_bytes : 0, ceil_div(bytes_per_chunk, steps), steps};
  }

  static int64_t block_bytes(const PackedMatrix& matrix) {
    return matrix.blocks.factor_bytes + kBlockChunks * matrix.blocks.bits * kPlaneBytes;
  }

  static int64_t panel_bytes(const PackedMatrix& matrix) {
    return ceil_div(matrix.inputs, kBlockInputs) * matrix.blocks.factor_bytes +
           matrix.num_chunks() * matrix.blocks.bits * kPlaneBytes;
  }

  static char* panel_of(const PackedMatrix& matrix, int64_t padded_output) {
    return static_cast<char*>(matrix.panels) + padded_output / kPanelOutputs * panel_bytes(matrix);
  }
};
