// Matrix multiplication, which this folder builds from four separate parts:
//
//   activations.h  packs the activations, once for all the matrices that use them;
//   this file      divides a list of products, each a matrix and its rows, into the pool's tasks;
//   formats.h      decodes the weights for a microkernel, which computes the sums of a tile;
//   epilogues.h    turns the sums into results.
//
// A task multiplies a band of tiles by a pair of panels, or by one panel. How the work is divided
// depends on the number of threads. The results do not, because a sum is never divided.
#pragma once

#include "activations.h"
#include "epilogues.h"
#include "formats.h"

// A matrix, the rows that are multiplied by it, and what becomes of the sums.
template <class Format, class Epilogue>
struct Product {
  PackedMatrix matrix;
  typename PackedActivations<typename Format::Microkernel>::Rows rows;
  Epilogue epilogue;
};

// Consecutive tiles of one product, whose activations stay in the L2 cache while all the panels
// stream through it.
template <class Format, class Epilogue>
struct Band {
  using Microkernel = typename Format::Microkernel;

  const Product<Format, Epilogue>* product;
  const RowTile<Microkernel>* tiles;
  int64_t num_tiles;
  int64_t first_task;  // The band has a task for each pair of panels, or for each panel.

  // Multiplies the tiles by `Panels` panels of a pair, from the one in `first_half` on.
  template <int Panels>
  void run_task(int64_t pair, int64_t first_half) const {
    constexpr int kTaskVectors = Panels * kPanelOutputs / kLanes;
    const PackedMatrix matrix = product->matrix;
    const Epilogue epilogue = product->epilogue;
    const Strip<Format> panels(matrix, (first_half * matrix.num_pairs() + pair) * kPanelOutputs);
    const int64_t num_strips =
        kTaskVectors / Microkernel::max_vectors(tiles[0].num_rows, kTaskVectors);
    Prefetcher prefetcher = plan_prefetches(panels, Panels, num_tiles * num_strips);

    alignas(64) RowSums sums[Microkernel::kTileRows];
    for (const RowTile<Microkernel>* tile = tiles; tile < tiles + num_tiles; ++tile) {
      const TilePlace place{tile->first_row, tile->num_rows, pair, first_half, first_half + Panels};
      epilogue.prefetch_results(matrix, place);
      dispatch_constant<Microkernel::kTileRows>(tile->num_rows, [&](auto rows) {
        constexpr int kRows = decltype(rows)::value;
        constexpr int kVectors = Microkernel::max_vectors(kRows, kTaskVectors);
        for (int v = 0; v < kTaskVectors; v += kVectors) {
          float* out = sums[0] + first_half * kPanelOutputs + v * kLanes;
          Microkernel::template multiply<Format, kRows, kVectors>(tile->chunks, panels, v,
                                                                  prefetcher, out);
        }
      });
      epilogue.finish(matrix, place, sums);
    }
  }

  // A single pass over the panels prefetches just ahead of itself. If there are several passes,
  // each prefetches a part of the next task's panels, so that memory stays busy while they read
  // these from the cache.
  static Prefetcher plan_prefetches(const Strip<Format>& panels, int num_panels,
                                    int64_t num_passes) {
    const int64_t panel_bytes = panels.num_chunks * Format::kChunkBytes;
    const int64_t bytes_per_chunk = ceil_div(Format::kChunkBytes, num_passes);
    const int64_t steps = Microkernel::prefetch_steps(bytes_per_chunk);
    return {panels.weights + (num_passes == 1 ? Isa::kPrefetchBytes : panel_bytes),
            num_panels == 2 ? panels.half_bytes : 0, ceil_div(bytes_per_chunk, steps), steps};
  }
};

// Computes `products` [num_products] in one job. Their activations must be packed already.
template <class Format, class Epilogue>
void matmul(ThreadPool& pool, const Product<Format, Epilogue>* products, int64_t num_products) {
  using Chunk = typename Format::Microkernel::Chunk;
  constexpr int64_t kBandBytes = 384 << 10;
  const auto* const end = products + num_products;

  int64_t num_tiles = 0;
  int64_t num_pairs = 0;
  for (const auto* product = products; product < end; ++product) {
    num_tiles += product->rows.num_tiles;
    num_pairs += product->matrix.num_pairs();
  }
  // Large tasks are the most efficient. If there would be too few for the threads, the rows are cut
  // into more bands, and if that is not enough either, the pairs are cut into panels.
  const int64_t min_bands = ceil_div(pool.min_tasks(), std::max<int64_t>(num_pairs, 1));
  auto* bands = pool.scratch.allocate<Band<Format, Epilogue>>(num_tiles);
  int64_t num_bands = 0;
  int64_t num_tasks = 0;
  for (const auto* product = products; product < end; ++product) {
    const auto& rows = product->rows;
    const int64_t packed_bytes = rows.num_rows * product->matrix.num_chunks() * sizeof(Chunk);
    const int64_t count =
        std::min(rows.num_tiles, std::max(min_bands, ceil_div(packed_bytes, kBandBytes)));
    for (int64_t band = 0; band < count; ++band) {
      const int64_t begin_tile = band * rows.num_tiles / count;
      const int64_t end_tile = (band + 1) * rows.num_tiles / count;
      bands[num_bands++] = {product, rows.tiles + begin_tile, end_tile - begin_tile, num_tasks};
      num_tasks += product->matrix.num_pairs();
    }
  }

  auto band_of = [&](int64_t task) {
    auto is_started = [&](const auto& band) { return band.first_task <= task; };
    return std::partition_point(bands, bands + num_bands, is_started) - 1;
  };
  if constexpr (!Epilogue::kNeedsPairs) {
    if (num_tasks < pool.min_tasks()) {
      // The first halves come first, so that consecutive tasks read consecutive memory.
      return pool.parallel_for(2 * num_tasks, [&](int64_t task) {
        const auto* band = band_of(task % num_tasks);
        band->template run_task<1>(task % num_tasks - band->first_task, task / num_tasks);
      });
    }
  }
  pool.parallel_for(num_tasks, [&](int64_t task) {
    const auto* band = band_of(task);
    band->template run_task<2>(task - band->first_task, 0);
  });
}
