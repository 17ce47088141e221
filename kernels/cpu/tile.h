// The floating-point microkernel: a register tile of dot products. Linear layers use it, and so do
// both products of attention (queries by keys, and softmax weights by values).
//
// A tile multiplies a few rows of a left operand by a stored right operand. Each left element is
// broadcast, and each right vector holds neighbouring *outputs*, never neighbouring terms of one
// sum. So every output is summed in a single lane, in index order, and has the same bits in a tile
// of any shape. That is what makes results independent of the batch.
#pragma once

#include <utility>

#include "simd.h"

// How many consecutive terms of a sum are stored side by side in one lane. The bf16 dot-product
// instruction takes two, and int8_product.h sets four for int8 weights.
template <class T>
inline constexpr int kTermsPerLane = std::is_same_v<T, BFloat16> ? 2 : 1;

// Returns the offset of an element in a right operand, whose layout is
// [terms / kTermsPerLane, outputs, kTermsPerLane].
template <class T>
constexpr int64_t interleaved_offset(uint64_t term, uint64_t output, uint64_t num_outputs) {
  return (term / kTermsPerLane<T> * num_outputs + output) * kTermsPerLane<T> +
         term % kTermsPerLane<T>;
}

// The left operand's type, for a right operand of type T. It is bf16 if T is and the processor can
// multiply bf16, and float otherwise.
#if defined(__AVX512BF16__)
template <class T>
using LeftOperand = std::conditional_t<std::is_same_v<T, BFloat16>, BFloat16, float>;
#else
template <class T>
using LeftOperand = float;
#endif

// Returns how many vectors wide a tile of `rows` rows can be, up to `limit`. The registers must
// hold the tile's sums, one row of the right operand, and two spare vectors.
constexpr int max_tile_vectors(int rows, int limit) {
  return (rows + 1) * limit + 2 <= kRegisters ? limit : max_tile_vectors(rows, limit / 2);
}

template <int... I, class Body>
[[gnu::always_inline]] inline void unroll(std::integer_sequence<int, I...>, Body body) {
  (body(I), ...);
}

// Calls `body(0)` to `body(Count - 1)` with no loop, so that an array that `body` indexes by its
// argument can live in registers.
template <int Count, class Body>
[[gnu::always_inline]] inline void unroll(Body body) {
  unroll(std::make_integer_sequence<int, Count>{}, body);
}

// Calls `body` with min(value, Max) as a compile-time constant. `value` must be at least 1.
template <int Max, class Body>
inline void dispatch_constant(int64_t value, Body body) {
  if constexpr (Max > 1) {
    if (value < Max) return dispatch_constant<Max - 1>(value, body);
  }
  body(std::integral_constant<int, Max>{});
}

// Returns sum + a * b. AVX2 has only 16 registers, so volatile assembly fixes the order of the
// instructions there. Otherwise GCC would hoist the loads and spill the sums.
inline Vec add_product(Vec sum, Vec a, Vec b) {
#if defined(__AVX2__) && !defined(__AVX512F__)
  asm volatile("vfmadd231ps %2, %1, %0" : "+x"(sum) : "x"(a), "x"(b));
  return sum;
#else
  return multiply_add(a, b, sum);
#endif
}

// Loads the first or the second bf16 of each of `pairs` [kLanes, 2] as floats. On AVX2, assembly
// reads both operands from memory, because no register is free for the mask or for a copy.
inline Vec load_half_of_pairs(const BFloat16* pairs, bool second) {
#if defined(__AVX2__) && !defined(__AVX512F__)
  static constexpr Words kUpperHalf = Words{} + 0xffff0000;
  const auto& words = *reinterpret_cast<const BFloat16(*)[2 * kLanes]>(pairs);
  Vec v;
  if (second) {
    asm volatile("vmovdqu %1, %0; vpand %2, %0, %0" : "=x"(v) : "m"(words), "m"(kUpperHalf));
  } else {
    asm volatile("vmovdqu %1, %0; vpslld $16, %0, %0" : "=x"(v) : "m"(words));
  }
  return v;
#else
  return Vec(second ? read<Words>(pairs) & 0xffff0000 : read<Words>(pairs) << 16);
#endif
}

// The accumulators for [Rows, Vectors * kLanes] outputs. T is the right operand's type.
template <class T, int Rows, int Vectors>
struct Tile {
  Vec sums[Rows][Vectors] = {};

  // Adds the next kTermsPerLane<T> terms to every sum. `left(row)` returns the address of a row's
  // elements [kTermsPerLane], and `right(v)` that of a vector's [kLanes, kTermsPerLane].
  template <class Left, class Right>
  void accumulate(Left left, Right right) {
#if defined(__AVX512BF16__)
    if constexpr (std::is_same_v<T, BFloat16>) {
      __m512bh right_pairs[Vectors];
      unroll<Vectors>([&](int v) { right_pairs[v] = read<__m512bh>(right(v)); });
      unroll<Rows>([&](int row) {
        auto left_pair = __m512bh(Words{} + read<uint32_t>(left(row)));
        unroll<Vectors>([&](int v) {
          sums[row][v] = _mm512_dpbf16_ps(sums[row][v], right_pairs[v], left_pair);
        });
      });
    } else
#endif
      unroll<kTermsPerLane<T>>([&](int term) {
        Vec right_values[Vectors];
        unroll<Vectors>([&](int v) { right_values[v] = load_term(right(v), term); });
        unroll<Rows>([&](int row) {
          Vec left_value = splat(left(row)[term]);
          unroll<Vectors>([&](int v) {
            sums[row][v] = add_product(sums[row][v], left_value, right_values[v]);
          });
        });
      });
  }

  // Calls `body(row, v, sum)` for every vector of results.
  template <class Body>
  void for_each_sum(Body body) const {
    unroll<Rows>([&](int row) { unroll<Vectors>([&](int v) { body(row, v, sums[row][v]); }); });
  }

  // Loads one term of each lane of `from` [kLanes, kTermsPerLane] as floats.
  static Vec load_term(const T* from, [[maybe_unused]] int term) {
    if constexpr (kTermsPerLane<T> == 1) {
      return load(from);
    } else {
      return load_half_of_pairs(from, term);
    }
  }
};

// Starts to load the cache line at `address` into the L2 cache. An invalid address is harmless.
inline void prefetch(const void* address) { __builtin_prefetch(address, 0, 2); }
