// A register tile of floating-point dot products. Linear layers use it, and so do both
// products of attention (queries by keys, and softmax weights by values).
//
// A tile multiplies a few rows of a left operand by a stored right operand. Each left element is
// broadcast, and each right vector holds neighbouring *outputs*, never neighbouring terms of one
// sum. So every output is summed in a single lane, in index order, and has the same bits in a tile
// of any shape. That is what makes results independent of the batch.
#pragma once

#include <utility>

#include "simd.h"

// How many consecutive terms of a sum are stored side by side in one lane. The bf16 dot-product
// instruction takes two.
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
template <class T>
using LeftOperand =
    std::conditional_t<std::is_same_v<T, BFloat16> && Isa::kHasBf16Dot, BFloat16, float>;

// Returns how many vectors wide a tile can be, up to `limit`. Each vector of its width takes `sums`
// registers for the sums and one for the right operand, and `spare` registers must remain.
constexpr int max_tile_vectors(int sums, int spare, int limit) {
  const bool fits = (sums + 1) * limit + spare <= Isa::kRegisters;
  return fits || limit == 1 ? limit : max_tile_vectors(sums, spare, limit / 2);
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

// Transposes a square of floats. Each round moves one bit of the row's index into the lane's.
inline void transpose(Vec (&rows)[kLanes]) {
  constexpr auto kEachLane = std::make_integer_sequence<int, kLanes>{};
  unroll<__builtin_ctz(kLanes)>([&](int) {
    Vec mixed[kLanes];
    unroll<kLanes / 2>([&](int i) {
      mixed[2 * i] = interleave<0>(rows[i], rows[i + kLanes / 2], kEachLane);
      mixed[2 * i + 1] = interleave<kLanes / 2>(rows[i], rows[i + kLanes / 2], kEachLane);
    });
    unroll<kLanes>([&](int i) { rows[i] = mixed[i]; });
  });
}

// The accumulators for [Rows, Vectors * kLanes] outputs. T is the right operand's type.
template <class T, int Rows, int Vectors>
struct Tile {
  Vec sums[Rows][Vectors] = {};

  // Adds the next kTermsPerLane<T> terms to every sum. `left(row)` returns the address of a row's
  // elements [kTermsPerLane], and `right(v)` that of a vector's [kLanes, kTermsPerLane].
  template <class Left, class Right>
  void accumulate(Left left, Right right) {
    if constexpr (std::is_same_v<LeftOperand<T>, BFloat16>) {
      Words right_pairs[Vectors];
      unroll<Vectors>([&](int v) { right_pairs[v] = read<Words>(right(v)); });
      unroll<Rows>([&](int row) {
        const Words left_pair = Words{} + read<uint32_t>(left(row));
        unroll<Vectors>(
            [&](int v) { sums[row][v] = Isa::dot_bf16(sums[row][v], right_pairs[v], left_pair); });
      });
    } else {
      unroll<kTermsPerLane<T>>([&](int term) {
        Vec right_values[Vectors];
        unroll<Vectors>([&](int v) { right_values[v] = load_term(right(v), term); });
        unroll<Rows>([&](int row) {
          const Vec left_value = splat(left(row)[term]);
          unroll<Vectors>([&](int v) {
            sums[row][v] = Isa::add_product(sums[row][v], left_value, right_values[v]);
          });
        });
      });
    }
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
      return Isa::widen_half_of_pairs(from, term);
    }
  }
};

constexpr int64_t kCacheLineBytes = 64;

// Starts to load the cache line at `address` into the L2 cache. An invalid address is harmless.
inline void prefetch(const void* address) {
  __builtin_prefetch(address, /*for writing*/ 0, /*locality*/ 2);
  // GCC deletes a call to a function or a lambda that does nothing but prefetch. This prevents it.
  asm volatile("");
}

// Does the same for the L1 cache.
inline void prefetch_into_l1(const void* address) {
  __builtin_prefetch(address, /*for writing*/ 0, /*locality*/ 3);
  asm volatile("");
}
