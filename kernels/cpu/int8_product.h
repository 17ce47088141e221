// Multiplies by int8 weights, in integers.
//
// Each chunk of 32 activations is rounded to int8 with a scale of its own, so an outlier coarsens
// only its 31 neighbours, and no row affects another.
#pragma once

#include "panels.h"

// x86 multiplies unsigned bytes by signed ones, so weights are stored 128 too high.
struct Weight8 { uint8_t bits; };
constexpr int kWeightOffset = 128;

template <>
inline constexpr int kDepth<Weight8> = 4;

// AVX2 adds two products in 16 bits. They fit if the two activations together stay within 128,
// which costs a fraction of a bit; widening both sides instead is slower by a sixth.
#if defined(__AVX2__) && !defined(__AVX512VNNI__)
constexpr bool kLimitsPairs = true;
#else
constexpr bool kLimitsPairs = false;
#endif

// Adds to each lane the four products of its bytes.
inline Ints add_products(Ints sums, Ints weights, Ints x) {
#if defined(__AVX512VNNI__)
  return Ints(_mm512_dpbusd_epi32(__m512i(sums), __m512i(weights), __m512i(x)));
#elif defined(__AVX2__)
  Ints products;  // given intrinsics, GCC regroups the additions and spills half the sums
  asm volatile("vpmaddubsw %3, %2, %1; vpmaddwd %4, %1, %1; vpaddd %1, %0, %0"
               : "+x"(sums), "=&x"(products)
               : "x"(weights), "x"(x), "x"(Ints{} + 0x10001));
  return sums;
#else
  using Halves = int16_t __attribute__((vector_size(4 * kLanes)));
  using Bits = uint16_t __attribute__((vector_size(4 * kLanes)));
  for (Halves products : {Halves(Bits(weights) & 255) * (Halves(Bits(x) << 8) >> 8),
                          Halves(Bits(weights) >> 8) * (Halves(x) >> 8)})
    sums += (Ints(products) >> 16) + (Ints(Words(products) << 16) >> 16);
  return sums;
#endif
}

struct Int8Product {
  static constexpr int kTileRows = kRegisters == 32 ? 12 : 5;
  using Weight = Weight8;
  struct Chunk {
    int8_t values[kChunk];
    float scale;
    int32_t start;  // of the sum: it takes kWeightOffset out again
  };

  static Weight encode(int8_t value) { return {uint8_t(value + kWeightOffset)}; }
  static int8_t decode(Weight weight) { return int8_t(weight.bits - kWeightOffset); }

  [[gnu::flatten]] static void pack(const float* x, int64_t count, Chunk& to) {
    // With a constant count, the usual case has no test for the end of the row.
    to.scale = count >= kChunk ? round_to_int8<kLimitsPairs>(x, kChunk, to.values, kChunk)
                               : round_to_int8<kLimitsPairs>(x, count, to.values, kChunk);
    int16_t sum = 0;
    for (int8_t value : to.values) sum += value;
    to.start = -kWeightOffset * sum;
  }

  template <int Rows>
  [[gnu::flatten, gnu::noinline]] static void tile(const LinearArguments& a, const Chunk* x,
                                                   const Place& place) {
    constexpr int kVectors = Walk<Weight, Rows>::kVectors;
    const int64_t chunks = ceil_div(a.matrix.inputs, kChunk), span = a.matrix.span / kChunk;
    auto each = [](auto body) {
      unroll<Rows>([&](int r) { unroll<kVectors>([&](int v) { body(r, v); }); });
    };

    for (Walk<Weight, Rows> walk(a, place); walk.next_strip();) {
      const float* scales = a.matrix.scales;
      Vec totals[Rows][kVectors] = {};
      for (int64_t first = 0; first < chunks; first += span) {
        Vec parts[Rows][kVectors] = {};
        const Chunk* end = x + std::min(first + span, chunks) * Rows;
        for (const Chunk* chunk = x + first * Rows; chunk < end; chunk += Rows) {
          Ints sums[Rows][kVectors];
          each([&](int r, int v) { sums[r][v] = Ints{} + chunk[r].start; });
#pragma GCC unroll 8
          for (int i = 0; i < kChunk; i += kDepth<Weight>, walk.step()) {
            Ints terms[kVectors];
            unroll<kVectors>([&](int v) { terms[v] = read<Ints>(walk.weights(v)); });
            each([&](int r, int v) {
              const Ints factors = Ints{} + read<int32_t>(chunk[r].values + i);
              sums[r][v] = add_products(sums[r][v], terms[v], factors);
            });
          }
          each([&](int r, int v) {
            const Vec sum = __builtin_convertvector(sums[r][v], Vec);
            parts[r][v] = multiply_add(sum, splat(chunk[r].scale), parts[r][v]);
          });
        }
        each([&](int r, int v) {
          totals[r][v] = multiply_add(parts[r][v], load(scales + walk.output(v)), totals[r][v]);
        });
        scales += round_up(a.matrix.outputs, kPair);
      }
      walk.put(totals);
    }
  }
};
