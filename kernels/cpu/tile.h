// The one dot product, shared by matrix multiplication and both halves of attention.
//
// A vector holds neighbouring *outputs*, never neighbouring terms of one sum. Each output is so
// summed in a single lane, in index order, and comes out the same in a tile of any shape. That is
// what makes results independent of the batch.
#pragma once

#include <utility>

#include "simd.h"

// Terms of a sum that lie side by side in a lane.
template <class T>
inline constexpr int kDepth = std::is_same_v<T, BFloat16> ? 2 : 1;

// Where a stored operand keeps an element: it is laid out as [term / depth][output][depth].
template <class T>
constexpr int64_t interleave(uint64_t term, uint64_t output, uint64_t outputs) {
  return (term / kDepth<T> * outputs + output) * kDepth<T> + term % kDepth<T>;
}

// The type of the broadcast operand: bf16 where the processor multiplies bf16, else float.
#if defined(__AVX512BF16__)
template <class T>
using Operand = std::conditional_t<std::is_same_v<T, BFloat16>, BFloat16, float>;
#else
template <class T>
using Operand = float;
#endif

// The widest tile of `rows` rows whose sums, one row of operands and two spares fit the registers.
constexpr int widest_tile(int rows, int limit) {
  return (rows + 1) * limit + 2 <= kRegisters ? limit : widest_tile(rows, limit / 2);
}

template <int... I, class Body>
[[gnu::always_inline]] inline void unroll(std::integer_sequence<int, I...>, Body body) {
  (body(I), ...);
}

// A loop with no loop left in it, so that arrays indexed by its counter can live in registers.
template <int Count, class Body>
[[gnu::always_inline]] inline void unroll(Body body) {
  unroll(std::make_integer_sequence<int, Count>{}, body);
}

// Calls `body` with `value`, which lies in 1..Max, as a compile-time constant.
template <int Max, class Body>
inline void with_constant(int64_t value, Body body) {
  if constexpr (Max > 1) {
    if (value < Max) return with_constant<Max - 1>(value, body);
  }
  body(std::integral_constant<int, Max>{});
}

// With only 16 registers GCC must keep this order: it would hoist the loads, and spill the sums.
inline Vec add_product(Vec sum, Vec a, Vec b) {
#if defined(__AVX2__) && !defined(__AVX512F__)
  asm volatile("vfmadd231ps %2, %1, %0" : "+x"(sum) : "x"(a), "x"(b));
  return sum;
#else
  return multiply_add(a, b, sum);
#endif
}

// The first or the second bf16 of each lane. With 16 registers, none is free for a mask or a copy.
inline Vec widen_half(const BFloat16* pairs, bool second) {
#if defined(__AVX2__) && !defined(__AVX512F__)
  static constexpr Words kUpper = Words{} + 0xffff0000;
  const auto& words = *reinterpret_cast<const BFloat16(*)[2 * kLanes]>(pairs);
  Vec v;
  if (second) asm volatile("vmovdqu %1, %0; vpand %2, %0, %0" : "=x"(v) : "m"(words), "m"(kUpper));
  else asm volatile("vmovdqu %1, %0; vpslld $16, %0, %0" : "=x"(v) : "m"(words));
  return v;
#else
  return Vec(second ? read<Words>(pairs) & 0xffff0000 : read<Words>(pairs) << 16);
#endif
}

template <class T, int Rows, int Vectors>
struct Tile {
  Vec sums[Rows][Vectors] = {};

  // Adds kDepth<T> terms to every sum. `left(row)` and `right(vector)` give the operands' addresses.
  template <class Left, class Right>
  void accumulate(Left left, Right right) {
#if defined(__AVX512BF16__)
    if constexpr (std::is_same_v<T, BFloat16>) {
      __m512bh pairs[Vectors];
      unroll<Vectors>([&](int v) { pairs[v] = read<__m512bh>(right(v)); });
      unroll<Rows>([&](int r) {
        auto pair = __m512bh(Words{} + read<uint32_t>(left(r)));
        unroll<Vectors>([&](int v) { sums[r][v] = _mm512_dpbf16_ps(sums[r][v], pairs[v], pair); });
      });
    } else
#endif
      unroll<kDepth<T>>([&](int term) {
        Vec terms[Vectors];
        unroll<Vectors>([&](int v) { terms[v] = widen(right(v), term); });
        unroll<Rows>([&](int r) {
          Vec factor = splat(left(r)[term]);
          unroll<Vectors>([&](int v) { sums[r][v] = add_product(sums[r][v], factor, terms[v]); });
        });
      });
  }

  // Calls `body(row, vector, sum)` for every vector of results.
  template <class Body>
  void each(Body body) const {
    unroll<Rows>([&](int r) { unroll<Vectors>([&](int v) { body(r, v, sums[r][v]); }); });
  }

  static Vec widen(const T* from, [[maybe_unused]] int term) {
    if constexpr (kDepth<T> == 1) return load(from);
    else return widen_half(from, term);
  }
};

inline void prefetch(const void* address) { __builtin_prefetch(address, 0, 2); }
