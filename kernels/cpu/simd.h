// The SIMD vector types that every kernel is written over, with their math functions and their
// conversions to and from the storage dtypes.
//
// The types are GCC's vector extensions, as wide as the build's instruction set allows. Operators
// work lane by lane. A cast between two vector types, such as `Words(v)`, keeps the bits, and
// __builtin_convertvector converts the values.
#pragma once

#include <algorithm>
#include <cstdint>
#include <cstring>
#include <limits>
#include <type_traits>

#if defined(__AVX2__)
#include <immintrin.h>
#elif defined(__aarch64__)
#include <arm_neon.h>
#endif

// kLanes is the number of floats in a vector, and kRegisters is the number of vector registers.
#if defined(__AVX512F__)
constexpr int kLanes = 16;
constexpr int kRegisters = 32;
#elif defined(__AVX2__)
constexpr int kLanes = 8;
constexpr int kRegisters = 16;
#elif defined(__aarch64__)
constexpr int kLanes = 4;
constexpr int kRegisters = 32;
#else
constexpr int kLanes = 4;
constexpr int kRegisters = 16;
#endif

using Vec = float __attribute__((vector_size(4 * kLanes)));
using Words = uint32_t __attribute__((vector_size(4 * kLanes)));
using Ints = int32_t __attribute__((vector_size(4 * kLanes)));  // Comparisons also return this.
using Shorts = uint16_t __attribute__((vector_size(2 * kLanes)));

// A stored bfloat16. `load` and `store` convert it.
struct BFloat16 {
  uint16_t bits;
};

// A stored IEEE float16. `load` and `store` convert it.
struct Float16 {
  uint16_t bits;
};

constexpr float kInfinity = std::numeric_limits<float>::infinity();
constexpr float kLog2E = 1.44269504089f;
constexpr float kLn2 = 0.69314718056f;
// Adding this to a small float x leaves the integer round(x) in the low bits of the mantissa.
constexpr float kRoundingBias = 0x1.8p23f;

constexpr int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }
constexpr int64_t round_up(int64_t a, int64_t b) { return ceil_div(a, b) * b; }

// `read` and `write` copy a value's bytes, at any alignment and with no conversion.
template <class V>
inline V read(const void* from) {
  V value;
  std::memcpy(&value, from, sizeof value);
  return value;
}

template <class V>
inline void write(void* to, V value) {
  std::memcpy(to, &value, sizeof value);
}

// Puts `x` in every lane. x - 0 is exact, so the compiler emits only the broadcast.
inline Vec splat(float x) { return x - Vec{}; }

// Returns {0, 1, ..., kLanes - 1}.
inline Ints lane_indices() {
  Ints indices{};
  for (int i = 0; i < kLanes; ++i) indices[i] = i;
  return indices;
}

// Returns a * b + c, fused where the instruction set can.
inline Vec multiply_add(Vec a, Vec b, Vec c) {
#if defined(__AVX512F__)
  return _mm512_fmadd_ps(a, b, c);
#elif defined(__AVX2__)
  return _mm256_fmadd_ps(a, b, c);
#elif defined(__aarch64__)
  return vfmaq_f32(c, a, b);
#else
  return a * b + c;
#endif
}

inline Vec maximum(Vec a, Vec b) { return a > b ? a : b; }

// Names the type of a vector of `Lanes` floats.
template <int Lanes>
struct FloatVector {
  typedef float Type __attribute__((vector_size(4 * Lanes)));
};

// Reduces the floats at `lanes` [Lanes] to one, by repeatedly combining the two halves.
template <int Lanes = kLanes, class Combine>
inline float reduce_lanes(const void* lanes, Combine combine) {
  using Half = typename FloatVector<Lanes / 2>::Type;
  Half half =
      combine(read<Half>(lanes), read<Half>(static_cast<const char*>(lanes) + sizeof(Half)));
  if constexpr (Lanes == 4) {
    return combine(half[0], half[1]);
  } else {
    return reduce_lanes<Lanes / 2>(&half, combine);
  }
}

inline float reduce_sum(Vec v) {
  return reduce_lanes(&v, [](auto a, auto b) { return a + b; });
}

inline float reduce_max(Vec v) {
  return reduce_lanes(&v, [](auto a, auto b) { return a > b ? a : b; });
}

// Returns 2^x with a relative error under 2e-7. The result is exactly 1 at 0, exactly 0 below -126,
// and NaN for NaN. round(x) becomes the float's exponent, and a Taylor series covers the remainder.
inline Vec fast_exp2(Vec x) {
  x = x > 127.f ? splat(127.f) : x;
  Vec biased = x + kRoundingBias;
  Vec remainder = (x - (biased - kRoundingBias)) * kLn2;
  Vec series = splat(1.f / 720);
  for (float coefficient : {1.f / 120, 1.f / 24, 1.f / 6, 1.f / 2, 1.f, 1.f})
    series = multiply_add(series, remainder, splat(coefficient));
  return x < -126.f ? Vec{} : series * Vec((Words(biased) + 127) << 23);
}

// Returns ln(x) for a normal, positive x. The logarithm of the mantissa m comes from the series of
// 2 atanh((m - 1) / (m + 1)).
inline Vec fast_log(Vec x) {
  // Subtracting the bits of sqrt(1/2) puts the mantissa between sqrt(1/2) and sqrt(2).
  constexpr int32_t kSqrtHalfBits = 0x3f3504f3;
  Ints exponent = (Ints(x) - kSqrtHalfBits) >> 23;
  Vec mantissa = Vec(Words(x) - (Words(exponent) << 23));
  Vec ratio = (mantissa - 1.f) / (mantissa + 1.f);
  Vec series = splat(2.f / 9);
  for (float coefficient : {2.f / 7, 2.f / 5, 2.f / 3, 2.f})
    series = multiply_add(series, ratio * ratio, splat(coefficient));
  return multiply_add(__builtin_convertvector(exponent, Vec), splat(kLn2), series * ratio);
}

// Each `load` reads `from` [kLanes], and converts the values to float.
inline Vec load(const float* from) { return read<Vec>(from); }

inline Vec load(const BFloat16* from) {
  return Vec(__builtin_convertvector(read<Shorts>(from), Words) << 16);
}

inline Vec load(const Float16* from) {
#if defined(__AVX512F__)
  return _mm512_maskz_cvtph_ps(0xffff, read<__m256i>(from));
#elif defined(__AVX2__)
  return _mm256_cvtph_ps(read<__m128i>(from));
#else
  Words bits = __builtin_convertvector(read<Shorts>(from), Words);
  // The multiplication corrects the exponent's bias, and also works for subnormal numbers.
  Vec magnitude = Vec((bits & 0x7fff) << 13) * 0x1p112f;
  Words not_finite = Words(magnitude >= 65536.f) & 0x7f800000;
  return Vec(Words(magnitude) | not_finite | ((bits & 0x8000) << 16));
#endif
}

inline Vec load(const int8_t* from) {
#if defined(__AVX512F__)
  const Ints values = Ints(_mm512_maskz_cvtepi8_epi32(0xffff, read<__m128i>(from)));
#elif defined(__AVX2__)
  const Ints values = Ints(_mm256_cvtepi8_epi32(_mm_cvtsi64_si128(read<int64_t>(from))));
#else
  const Ints values = {from[0], from[1], from[2], from[3]};
#endif
  return __builtin_convertvector(values, Vec);
}

// Each `store` writes `to` [kLanes]. The 16-bit ones round to nearest, with ties to even.
inline void store(float* to, Vec v) { write(to, v); }

inline void store(BFloat16* to, Vec v) {
#if defined(__AVX512BF16__)
  write(to, _mm512_cvtneps_pbh(v));
#else
  constexpr uint32_t kNanBits = 0x7fc0;
  Words rounded = (Words(v) + 0x7fff + ((Words(v) >> 16) & 1)) >> 16;
  write(to, __builtin_convertvector(v == v ? rounded : Words{} + kNanBits, Shorts));
#endif
}

inline void store(Float16* to, Vec v) {
#if defined(__AVX512F__)
  write(to, _mm512_maskz_cvtps_ph(0xffff, v, _MM_FROUND_TO_NEAREST_INT));
#elif defined(__AVX2__)
  write(to, _mm256_cvtps_ph(v, _MM_FROUND_TO_NEAREST_INT));
#else
  constexpr uint32_t kInfinityBits = 0x7c00;
  constexpr uint32_t kNanBits = 0x7e00;
  Words magnitude = Words(v) & 0x7fffffff;
  Words normal = (magnitude - (112 << 23) + 0xfff + ((magnitude >> 13) & 1)) >> 13;
  // Adding 0.5 rounds to a multiple of 2^-24, which is the spacing of float16's subnormal numbers.
  Words subnormal = Words(Vec(magnitude) + 0.5f) - Words(splat(0.5f));
  Words bits = Vec(magnitude) < 0x1p-14f ? subnormal : normal;
  bits = Vec(magnitude) >= 65520.f ? Words{} + kInfinityBits : bits;
  bits = v == v ? bits : Words{} + kNanBits;
  write(to, __builtin_convertvector(bits | ((Words(v) >> 16) & 0x8000), Shorts));
#endif
}

// The next two are for the end of a row, where only `count` floats may be left. Only the first
// `count` lanes touch memory, and a load fills the others with `padding`.
inline Vec load(const float* from, int64_t count, float padding = 0) {
  if (count >= kLanes) return load(from);
  Vec v = splat(padding);
  for (int i = 0; i < count; ++i) v[i] = from[i];
  return v;
}

inline void store(float* to, Vec v, int64_t count) {
  if (count >= kLanes) return store(to, v);
  for (int i = 0; i < count; ++i) to[i] = v[i];
}

// Converts `from` [count] into `to` [padded_count], and pads it with zeros. `padded_count` must be
// a multiple of kLanes.
template <class T>
inline void convert(const float* from, int64_t count, T* to, int64_t padded_count) {
  for (int64_t i = 0; i < padded_count; i += kLanes) store(to + i, load(from + i, count - i));
}

// Writes the lowest byte of each lane to `to` [kLanes].
inline void store_low_bytes(int8_t* to, Words v) {
#if defined(__AVX2__) && !defined(__AVX512F__)
  // For AVX2, GCC would compile the generic code below to extract the bytes one at a time.
  const Words gathered = Words(_mm256_shuffle_epi8(__m256i(v), _mm256_set1_epi32(0x0c080400)));
  write(to, gathered[0]);
  write(to + 4, gathered[4]);
#else
  typedef int8_t Bytes __attribute__((vector_size(kLanes)));
  write(to, __builtin_convertvector(v, Bytes));
#endif
}

// Quantizes `from` [count] into `to` [padded_count] as integers from -127 to 127, and pads it with
// zeros. Returns the scale, which is NaN if any input is not finite.
//
// With `LimitPairSums`, the limit of 127 applies to the sum of the magnitudes of each pair of
// neighbours, before they are rounded. int8_product.h says why AVX2 needs that.
template <bool LimitPairSums = false>
inline float quantize_int8(const float* from, int64_t count, int8_t* to, int64_t padded_count) {
  using Pairs = uint64_t __attribute__((vector_size(4 * kLanes)));
  Vec absmax = splat(1e-30f);
  Vec zero_or_nan{};  // x * 0 is NaN exactly if x is not finite.
  for (int64_t i = 0; i < padded_count; i += kLanes) {
    Vec magnitude = Vec(Words(load(from + i, count - i)) & 0x7fffffff);
    if constexpr (LimitPairSums) magnitude += Vec(Pairs(magnitude) >> 32);
    absmax = maximum(absmax, magnitude);
    zero_or_nan += magnitude * 0.f;
  }
  const float scale = reduce_max(absmax) / 127;
  const float inverse_scale = 1 / scale;
  for (int64_t i = 0; i < padded_count; i += kLanes) {
    const Words quantized = Words(load(from + i, count - i) * inverse_scale + kRoundingBias);
    store_low_bytes(to + i, quantized);
  }
  return scale + reduce_sum(zero_or_nan);
}

// The dtype of a stored tensor. The values match DTYPE_CODES in library.py.
enum class DType : int64_t { kFloat32, kBFloat16, kFloat16, kInt8 };

// Calls `body` with a zero of the C++ type for `dtype`, from which a generic lambda gets the type.
template <class Body>
inline void dispatch_float_dtype(DType dtype, Body body) {
  if (dtype == DType::kBFloat16) return body(BFloat16{});
  if (dtype == DType::kFloat16) return body(Float16{});
  body(float{});
}

// Does the same as dispatch_float_dtype, and also accepts int8.
template <class Body>
inline void dispatch_dtype(DType dtype, Body body) {
  if (dtype == DType::kInt8) return body(int8_t{});
  dispatch_float_dtype(dtype, body);
}
