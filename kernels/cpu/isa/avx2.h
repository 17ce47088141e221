// The traits of x86 with 256-bit vectors.
//
// There are only 16 registers, so the inner loops' instructions are volatile assembly, which fixes
// their order. With intrinsics, GCC hoists the loads, regroups the additions and spills the sums.
#pragma once

#include <immintrin.h>

#include "portable.h"

// AVX2 with FMA and F16C: Haswell, Zen 1 to 3.
struct Avx2 : Portable {
  // `vpmaddubsw` adds two neighbouring products in 16 bits. The limit costs a fraction of a bit of
  // precision, whereas widening both operands would be slower by a sixth.
  static constexpr bool kLimitsPairSums = true;
  static constexpr bool kHasNarrowDot = true;

  static Vec multiply_add(Vec a, Vec b, Vec c) { return _mm256_fmadd_ps(a, b, c); }

  static Vec add_product(Vec sum, Vec a, Vec b) {
    asm volatile("vfmadd231ps %2, %1, %0" : "+x"(sum) : "x"(a), "x"(b));
    return sum;
  }

  // Otherwise GCC would keep a vector of zeros in a register, and spill a sum for it.
  static Ints zero_sums() {
    Ints sums;
    asm volatile("vpxor %0, %0, %0" : "=x"(sums));
    return sums;
  }

  // The activations are broadcast anew each time, because no register is free to keep them.
  static Ints dot_int8(Ints sums, Ints weights, const int8_t* activations) {
    const auto& bytes = *reinterpret_cast<const int8_t (*)[4]>(activations);
    const Ints ones = Ints{} + 0x00010001;
    Ints products;
    asm volatile(
        "vpbroadcastd %3, %1; vpmaddubsw %1, %2, %1; vpmaddwd %4, %1, %1; vpaddd %1, %0, %0"
        : "+x"(sums), "=&x"(products)
        : "x"(weights), "m"(bytes), "x"(ones));
    return sums;
  }

  static Ints dot_int8_narrow(Ints sums, Ints weights, Ints x) {
    Ints products;
    asm volatile("vpmaddubsw %3, %2, %1; vpaddw %1, %0, %0"
                 : "+x"(sums), "=&x"(products)
                 : "x"(weights), "x"(x));
    return sums;
  }

  // The ones are read from memory, because no register is free for them.
  static Ints widen_sums(Ints sums) {
    static constexpr Ints kOnes = Ints{} + 0x00010001;
    asm volatile("vpmaddwd %1, %0, %0" : "+x"(sums) : "m"(kOnes));
    return sums;
  }

  static Words load_byte_table(const uint8_t* bytes) {
    return Words(_mm256_broadcastsi128_si256(read<__m128i>(bytes)));
  }

  static Words look_up(Words table, Words indices) {
    return Words(_mm256_shuffle_epi8(__m256i(table), __m256i(indices)));
  }

  // Both operands are read from memory, because no register is free for the mask or for a copy.
  static Vec widen_half_of_pairs(const BFloat16* pairs, bool second) {
    static constexpr Words kUpperHalf = Words{} + 0xffff0000;
    const auto& words = *reinterpret_cast<const BFloat16(*)[2 * kLanes]>(pairs);
    Vec v;
    if (second) {
      asm volatile("vmovdqu %1, %0; vpand %2, %0, %0" : "=x"(v) : "m"(words), "m"(kUpperHalf));
    } else {
      asm volatile("vmovdqu %1, %0; vpslld $16, %0, %0" : "=x"(v) : "m"(words));
    }
    return v;
  }

  static Vec widen_float16(const Float16* from) { return _mm256_cvtph_ps(read<__m128i>(from)); }

  static Vec widen_int8(const int8_t* from) {
    return _mm256_cvtepi32_ps(_mm256_cvtepi8_epi32(_mm_cvtsi64_si128(read<int64_t>(from))));
  }

  static Shorts narrow_to_float16(Vec v) {
    return Shorts(_mm256_cvtps_ph(v, _MM_FROUND_TO_NEAREST_INT));
  }

  // GCC would compile the portable code to extract the bytes one at a time.
  static void store_low_bytes(int8_t* to, Words v) {
    const Words gathered = Words(_mm256_shuffle_epi8(__m256i(v), _mm256_set1_epi32(0x0c080400)));
    write(to, gathered[0]);
    write(to + 4, gathered[4]);
  }

  static bool any(Ints mask) { return _mm256_movemask_ps(Vec(mask)) != 0; }
};

// AVX2 with the 256-bit VNNI instructions: Intel's processors without AVX-512, from Alder Lake on.
struct AvxVnni : Avx2 {
  static constexpr bool kLimitsPairSums = false;
  static constexpr bool kHasNarrowDot = false;

  // Without the prefix, the assembler would choose AVX-512's encoding.
  static Ints dot_int8(Ints sums, Ints weights, const int8_t* activations) {
    const Ints x = splat_bytes(activations);
    asm volatile("%{vex%} vpdpbusd %2, %1, %0" : "+x"(sums) : "x"(weights), "x"(x));
    return sums;
  }
};
