// The microkernel for int8 weights (W8A8), which multiplies in integers.
//
// Each chunk of 32 activations is quantized to int8 with a scale of its own. So an outlier costs
// precision only in its 31 neighbours, and no row affects another. A chunk's integer sum is exact.
// It is multiplied by the chunk's scale, and the sum over a weight group by the group's scale.
#pragma once

#include "panels.h"

constexpr int kWeightOffset = 128;

// An int8 weight plus kWeightOffset. x86 multiplies unsigned bytes by signed ones, so one of the
// two operands must be unsigned.
struct OffsetWeight {
  uint8_t bits;
};

template <>
inline constexpr int kTermsPerLane<OffsetWeight> = 4;

// AVX2 adds two neighbouring products in 16 bits. The sum fits if the magnitudes of the two
// activations add up to at most 128, so they are quantized with that limit. It costs a fraction of
// a bit of precision, whereas widening both operands would be slower by a sixth.
#if defined(__AVX2__) && !defined(__AVX512VNNI__)
constexpr bool kLimitPairSums = true;
#else
constexpr bool kLimitPairSums = false;
#endif

// Adds to each lane of `sums` the dot product of that lane's four unsigned bytes in `weights` and
// its four signed bytes in `x`.
inline Ints add_products(Ints sums, Ints weights, Ints x) {
#if defined(__AVX512VNNI__)
  return Ints(_mm512_dpbusd_epi32(__m512i(sums), __m512i(weights), __m512i(x)));
#elif defined(__AVX2__)
  // This is assembly because, with intrinsics, GCC regroups the additions and spills half the sums.
  Ints products;
  asm volatile("vpmaddubsw %3, %2, %1; vpmaddwd %4, %1, %1; vpaddd %1, %0, %0"
               : "+x"(sums), "=&x"(products)
               : "x"(weights), "x"(x), "x"(Ints{} + 0x10001));
  return sums;
#else
  // The even bytes and the odd bytes are each multiplied in 16 bits.
  using Int16s = int16_t __attribute__((vector_size(4 * kLanes)));
  using Uint16s = uint16_t __attribute__((vector_size(4 * kLanes)));
  for (Int16s products : {Int16s(Uint16s(weights) & 255) * (Int16s(Uint16s(x) << 8) >> 8),
                          Int16s(Uint16s(weights) >> 8) * (Int16s(x) >> 8)})
    sums += (Ints(products) >> 16) + (Ints(Words(products) << 16) >> 16);
  return sums;
#endif
}

// The `Product` of `matmul` (panels.h) for int8 weights.
struct Int8Product {
  static constexpr int kTileRows = kRegisters == 32 ? 12 : 5;
  using Weight = OffsetWeight;

  // A quantized group of one row's activations.
  struct Chunk {
    int8_t values[kChunkInputs];
    float scale;
    int32_t offset_correction;  // A sum starts from this value, which cancels kWeightOffset.
  };

  static Weight encode(int8_t value) { return {uint8_t(value + kWeightOffset)}; }
  static int8_t decode(Weight weight) { return int8_t(weight.bits - kWeightOffset); }

  // Quantizes the first kChunkInputs of `x` [count], and pads a shorter rest with zeros.
  [[gnu::flatten]] static void pack_chunk(const float* x, int64_t count, Chunk& to) {
    // The usual case passes a constant count, so that it needs no test for the end of the row.
    to.scale = count >= kChunkInputs
                   ? quantize_int8<kLimitPairSums>(x, kChunkInputs, to.values, kChunkInputs)
                   : quantize_int8<kLimitPairSums>(x, count, to.values, kChunkInputs);
    int16_t sum = 0;
    for (int8_t value : to.values) sum += value;
    to.offset_correction = -kWeightOffset * sum;
  }

  // Multiplies `x` [chunks, Rows] by the pair of panels at `place`, and stores the results.
  template <int Rows>
  [[gnu::flatten, gnu::noinline]] static void multiply_tile(const LinearArguments& args,
                                                            const Chunk* x,
                                                            const TilePlace& place) {
    constexpr int kVectors = PanelCursor<Weight, Rows>::kVectors;
    const int64_t num_chunks = ceil_div(args.matrix.inputs, kChunkInputs);
    const int64_t chunks_per_group = args.matrix.group_size / kChunkInputs;
    auto for_each_sum = [](auto body) {
      unroll<Rows>([&](int row) { unroll<kVectors>([&](int v) { body(row, v); }); });
    };

    for (PanelCursor<Weight, Rows> cursor(args, place); cursor.next_strip();) {
      const float* weight_scales = args.matrix.scales;
      Vec totals[Rows][kVectors] = {};
      for (int64_t first_chunk = 0; first_chunk < num_chunks; first_chunk += chunks_per_group) {
        Vec group_sums[Rows][kVectors] = {};
        const Chunk* end = x + std::min(first_chunk + chunks_per_group, num_chunks) * Rows;
        for (const Chunk* chunk = x + first_chunk * Rows; chunk < end; chunk += Rows) {
          Ints chunk_sums[Rows][kVectors];
          for_each_sum([&](int row, int v) {
            chunk_sums[row][v] = Ints{} + chunk[row].offset_correction;
          });
#pragma GCC unroll 8
          for (int i = 0; i < kChunkInputs; i += kTermsPerLane<Weight>, cursor.advance()) {
            Ints weights[kVectors];
            unroll<kVectors>([&](int v) { weights[v] = read<Ints>(cursor.weights(v)); });
            for_each_sum([&](int row, int v) {
              const Ints activations = Ints{} + read<int32_t>(chunk[row].values + i);
              chunk_sums[row][v] = add_products(chunk_sums[row][v], weights[v], activations);
            });
          }
          for_each_sum([&](int row, int v) {
            const Vec sum = __builtin_convertvector(chunk_sums[row][v], Vec);
            group_sums[row][v] = multiply_add(sum, splat(chunk[row].scale), group_sums[row][v]);
          });
        }
        for_each_sum([&](int row, int v) {
          totals[row][v] = multiply_add(group_sums[row][v], load(weight_scales + cursor.output(v)),
                                        totals[row][v]);
        });
        weight_scales += round_up(args.matrix.outputs, kPairOutputs);
      }
      cursor.store_results(totals);
    }
  }
};
