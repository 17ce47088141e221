// The traits of x86 with 512-bit vectors.
//
// The inner loops' instructions are volatile assembly, for the reason that avx2.h gives.
// The conversions use their masked forms, because the plain ones trip GCC 12's warnings.
#pragma once

#include <immintrin.h>

#include <initializer_list>

#include "portable.h"

// AVX-512 with VNNI: Cascade Lake, Ice Lake.
struct Avx512 : Portable {
  static constexpr int kRegisters = 32;
  static constexpr int kFloatTileRows = 12;
  static constexpr int kInt8TileRows = 6;
  static constexpr int64_t kPrefetchBytes = 2048;

  static Vec multiply_add(Vec a, Vec b, Vec c) { return _mm512_fmadd_ps(a, b, c); }

  static Vec add_product(Vec sum, Vec a, Vec b) {
    asm volatile("vfmadd231ps %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
    return sum;
  }

  static Ints dot_int8(Ints sums, Ints weights, const int8_t* activations) {
    const Ints x = splat_bytes(activations);
    asm volatile("vpdpbusd %2, %1, %0" : "+v"(sums) : "v"(weights), "v"(x));
    return sums;
  }

  static Words load_byte_table(const uint8_t* bytes) {
    return Words(_mm512_maskz_broadcast_i32x4(0xffff, read<__m128i>(bytes)));
  }

  static Words look_up(Words table, Words indices) {
    return Words(_mm512_shuffle_epi8(__m512i(table), __m512i(indices)));
  }

  static Vec load_first(const float* from, int count, float padding) {
    return _mm512_mask_loadu_ps(splat(padding), (1 << count) - 1, from);
  }

  static void store_first(float* to, Vec v, int count) {
    _mm512_mask_storeu_ps(to, (1 << count) - 1, v);
  }

  static Vec widen_float16(const Float16* from) {
    return _mm512_maskz_cvtph_ps(0xffff, read<__m256i>(from));
  }

  static Vec widen_int8(const int8_t* from) {
    const Ints values = Ints(_mm512_maskz_cvtepi8_epi32(0xffff, read<__m128i>(from)));
    return __builtin_convertvector(values, Vec);
  }

  static Shorts narrow_to_float16(Vec v) {
    return Shorts(_mm512_maskz_cvtps_ph(0xffff, v, _MM_FROUND_TO_NEAREST_INT));
  }

  // GCC would compile the portable code to extract the bytes one at a time.
  static void store_low_bytes(int8_t* to, Words v) {
    write(to, _mm512_maskz_cvtepi32_epi8(0xffff, __m512i(v)));
  }

  static bool any(Ints mask) { return _mm512_movepi32_mask(__m512i(mask)) != 0; }
};

#if defined(__AVX512BF16__)
// AVX-512 with bf16 products: Sapphire Rapids, Zen 4 and later.
struct Avx512Bf16 : Avx512 {
  static constexpr bool kHasBf16Dot = true;
  static constexpr bool kHasWinograd = true;

  // On Intel's cores, additions of 512 bits take the same ports as multiply-adds.
  static bool prefers_winograd() { return __builtin_cpu_is("amd"); }

  static Vec dot_bf16(Vec sums, Words a, Words b) {
    asm volatile("vdpbf16ps %2, %1, %0" : "+v"(sums) : "v"(a), "v"(b));
    return sums;
  }

  // The polynomial is a minimax fit on [0, 1), with a relative error under 3e-6.
  static Vec coarse_exp2(Vec x) {
    const Vec fraction = _mm512_maskz_reduce_ps(0xffff, x, _MM_FROUND_FLOOR | _MM_FROUND_NO_EXC);
    Vec series = splat(0.0134273978f);
    for (float coefficient : {0.0522410248f, 0.241281116f, 0.693044682f, 1.f})
      series = multiply_add(series, fraction, splat(coefficient));
    return _mm512_maskz_scalef_ps(0xffff, series, x);
  }

  static Shorts narrow_to_bf16(Vec v) { return Shorts(_mm512_cvtneps_pbh(v)); }
};
#endif
