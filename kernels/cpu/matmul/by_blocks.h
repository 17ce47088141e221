// Reads a matrix in a block format (blocks.h).
#pragma once

#include "activations.h"
#include "blocks.h"
#include "epilogues.h"

// A task unpacks one block of each panel into the L1 cache, and multiplies all its tiles by that.
// One row takes the same path as many, so it has the same bits, and no microkernel depends on the
// width of a code. Unpacking takes less time than reading the block from memory does.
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
      Format::pack_chunk(layout.bits, codes, padded_output % kPanelOutputs, chunk);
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
      Format::unpack(matrix, stored, ceil_div(count, kChunkInputs), block);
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
      const Task<Microkernel> part{task.tiles + begin, end - begin, task.pair, task.first_half};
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

  // Adds the products of the task's tiles to `sums`, which has a row for each of their rows.
  template <int Panels>
  [[gnu::noinline]] static void accumulate(const PackedMatrix& matrix, const Task<Microkernel> task,
                                           RowSums* sums) {
    constexpr int kTaskVectors = Panels * kPanelOutputs / kLanes;
    const char* panels[Panels];
    for (int panel = 0; panel < Panels; ++panel) {
      const int64_t half = task.first_half + panel;
      panels[panel] = panel_of(matrix, (half * matrix.num_pairs() + task.pair) * kPanelOutputs);
    }
    Block blocks[Panels];
    for (int64_t first = 0; first < matrix.num_chunks(); first += kBlockChunks) {
      const int64_t num_chunks = std::min<int64_t>(kBlockChunks, matrix.num_chunks() - first);
      for (int panel = 0; panel < Panels; ++panel) {
        Format::unpack(matrix, panels[panel], num_chunks, blocks[panel]);
        panels[panel] += block_bytes(matrix);
      }
      float* out = sums[0] + task.first_half * kPanelOutputs;
      for (const auto* tile = task.tiles; tile < task.tiles + task.num_tiles; ++tile) {
        dispatch_constant<Microkernel::kTileRows>(tile->num_rows, [&](auto rows) {
          constexpr int kRows = decltype(rows)::value;
          constexpr int kVectors = Microkernel::max_vectors(kRows, kTaskVectors);
          for (int v = 0; v < kTaskVectors; v += kVectors) {
            const BlockStrip<Block> strip{blocks + v * kLanes / kPanelOutputs,
                                          v * kLanes % kPanelOutputs, num_chunks};
            Microkernel::template accumulate<kRows, kVectors>(matrix, tile->chunks + first * kRows,
                                                              strip, out + v * kLanes);
          }
        });
        out += tile->num_rows * kPairOutputs;
      }
    }
  }

  static int64_t block_bytes(const PackedMatrix& matrix) {
    return matrix.blocks.factor_bytes + kBlockChunks * matrix.blocks.bits * kPlaneBytes;
  }

  static char* panel_of(const PackedMatrix& matrix, int64_t padded_output) {
    const int64_t num_blocks = ceil_div(matrix.inputs, kBlockInputs);
    const int64_t panel_bytes = num_blocks * matrix.blocks.factor_bytes +
                                matrix.num_chunks() * matrix.blocks.bits * kPlaneBytes;
    return static_cast<char*>(matrix.panels) + padded_output / kPanelOutputs * panel_bytes;
  }
};
