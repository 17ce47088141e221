// Matrix multiplication, which this folder builds from four separate parts:
//
//   activations.h  packs the activations, once for all the matrices that use them;
//   this file      divides a list of products, each a matrix and its rows, into the pool's tasks;
//   in_place.h     and by_blocks.h run a task: they feed the weights of a format (formats.h,
//                  blocks.h) to a microkernel, which computes the sums of a tile;
//   epilogues.h    turns the sums into results.
//
// A task multiplies a band of tiles by a pair of panels, or by one panel. How the work is divided
// depends on the number of threads. The results do not, because a sum is never divided.
#pragma once

#include "by_blocks.h"
#include "in_place.h"

// Calls `body` with a value of the class that reads matrices of this dtype, from which a generic
// lambda gets the type. Such a reader provides:
//
// - Microkernel, which decides how the activations are packed;
// - Value, the type of a weight or a code in a row-major matrix;
// - `pack_row` and `read_row`, which write one output's weights and read them back as floats;
// - `multiply`, which runs a task.
template <class Body>
void dispatch_reader(DType dtype, Body body) {
  if (dtype == DType::kUint8) return body(ByBlocks<IntegerBlocks>{});
  if (dtype == DType::kFloat8) return body(ByBlocks<Fp8Blocks>{});
  if (dtype == DType::kInt8) return body(InPlace<Int8Format>{});
  if constexpr (Isa::kHasWinograd) {
    if (dtype == DType::kWinograd) return body(InPlace<WinogradFormat>{});
  }
  dispatch_float_dtype(dtype, [&](auto zero) { body(InPlace<FloatFormat<decltype(zero)>>{}); });
}

// A matrix, the rows that are multiplied by it, and what becomes of the sums.
template <class Reader, class Epilogue>
struct Product {
  PackedMatrix matrix;
  typename PackedActivations<typename Reader::Microkernel>::Rows rows;
  Epilogue epilogue;
};

// Consecutive tiles of one product, whose activations stay in the L2 cache while all the panels
// stream through it.
template <class Reader, class Epilogue>
struct Band {
  using Microkernel = typename Reader::Microkernel;

  const Product<Reader, Epilogue>* product;
  const RowTile<Microkernel>* tiles;
  int64_t num_tiles;
  int64_t first_task;  // The band has a task for each pair of panels, or for each panel.

  // Multiplies the tiles by `Panels` panels of a pair, from the one in `first_half` on. `next` is
  // the band whose first task follows this one, or null.
  template <int Panels>
  void run_task(int64_t pair, int64_t first_half, const Band* next = nullptr) const {
    auto* next_panel = next ? static_cast<const char*>(next->product->matrix.panels) : nullptr;
    const Task<Microkernel> task{tiles, num_tiles, pair, first_half, next_panel};
    Reader::template multiply<Panels>(product->matrix, task, product->epilogue);
  }
};

// Computes `products` [num_products] in one job. Their activations must be packed already.
template <class Reader, class Epilogue>
void matmul(ThreadPool& pool, const Product<Reader, Epilogue>* products, int64_t num_products) {
  using Chunk = typename Reader::Microkernel::Chunk;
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
  auto* bands = pool.scratch.allocate<Band<Reader, Epilogue>>(num_tiles);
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
    const bool precedes_a_band = band + 1 < bands + num_bands && band[1].first_task == task + 1;
    band->template run_task<2>(task - band->first_task, 0, precedes_a_band ? band + 1 : nullptr);
  });
}
