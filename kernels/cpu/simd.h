// The vector math that every kernel is written in, and the conversions to and from the storage
// dtypes. All of it is written once, over the types and the traits in isa/.
#pragma once

#include <algorithm>
#include <limits>
#include <type_traits>
#include <utility>

#include "isa/isa.h"

constexpr float kInfinity = std::numeric_limits<float>::infinity();
constexpr float kLog2E = 1.44269504089f;
constexpr float kLn2 = 0.69314718056f;
// Adding this to a small float x leaves the integer round(x) in the low bits of the mantissa.
constexpr float kRoundingBias = 0x1.8p23f;

constexpr int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }
constexpr int64_t round_up(int64_t a, int64_t b) { return ceil_div(a, b) * b; }

// Returns {0, 1, ..., kLanes - 1}.
inline Ints lane_indices() {
  Ints indices{};
  for (int i = 0; i < kLanes; ++i) indices[i] = i;
  return indices;
}

inline Vec multiply_add(Vec a, Vec b, Vec c) { return Isa::multiply_add(a, b, c); }

// These take vectors of any type, and also numbers.
inline constexpr auto add = [](auto a, auto b) { return a + b; };
inline constexpr auto maximum = [](auto a, auto b) { return a > b ? a : b; };

// Names the type of a vector of `Lanes` elements.
template <class Element, int Lanes>
struct VectorOf {
  typedef Element Type __attribute__((vector_size(sizeof(Element) * Lanes)));
};

// Reduces the elements at `lanes` [Lanes] to one, by repeatedly combining the two halves.
template <class Element, int Lanes = kLanes, class Combine>
inline Element reduce_lanes(const void* lanes, Combine combine) {
  using Half = typename VectorOf<Element, Lanes / 2>::Type;
  Half half =
      combine(read<Half>(lanes), read<Half>(static_cast<const char*>(lanes) + sizeof(Half)));
  if constexpr (Lanes == 4) {
    return combine(half[0], half[1]);
  } else {
    return reduce_lanes<Element, Lanes / 2>(&half, combine);
  }
}

inline float reduce_sum(Vec v) { return reduce_lanes<float>(&v, add); }
inline uint32_t reduce_sum(Words v) { return reduce_lanes<uint32_t>(&v, add); }
inline float reduce_max(Vec v) { return reduce_lanes<float>(&v, maximum); }
inline int32_t reduce_max(Ints v) { return reduce_lanes<int32_t>(&v, maximum); }

// Returns {a[First], b[First], a[First + 1], b[First + 1], ...}, which compiles to a shuffle.
template <int First, int... Lane>
inline Vec interleave(Vec a, Vec b, std::integer_sequence<int, Lane...>) {
  return Vec{(Lane % 2 ? b : a)[First + Lane / 2]...};
}

// Returns 2^x for x from -126 to 127, with a relative error under 2e-7. It is exactly 1 at 0, and
// NaN for NaN. round(x) becomes the float's exponent, and a Taylor series covers the remainder.
inline Vec exp2_in_range(Vec x) {
  Vec biased = x + kRoundingBias;
  Vec remainder = (x - (biased - kRoundingBias)) * kLn2;
  Vec series = splat(1.f / 720);
  for (float coefficient : {1.f / 120, 1.f / 24, 1.f / 6, 1.f / 2, 1.f, 1.f})
    series = multiply_add(series, remainder, splat(coefficient));
  return series * Vec((Words(biased) + 127) << 23);
}

// Does the same for any x. The result is exactly 0 below -126, and stays finite above 127.
inline Vec fast_exp2(Vec x) {
  x = x > 127.f ? splat(127.f) : x;
  return x < -126.f ? Vec{} : exp2_in_range(x);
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

inline Vec load(const Float16* from) { return Isa::widen_float16(from); }
inline Vec load(const int8_t* from) { return Isa::widen_int8(from); }

// Returns the float16 bits of the FP8 (e4m3) number in each lane's upper byte, divided by this.
constexpr float kFp8InFloat16 = 256;

template <int Lanes>
inline auto fp8_as_float16(typename VectorOf<uint16_t, Lanes>::Type upper_bytes) {
  // The exponent has one bit fewer. The shift makes room for it, and the mask clears it.
  using Signed = typename VectorOf<int16_t, Lanes>::Type;
  return decltype(upper_bytes)(Signed(upper_bytes) >> 1) & 0xbf80;
}

inline Vec load(const Float8* from) {
  const auto bytes = read<VectorOf<uint8_t, kLanes>::Type>(from);
  const Shorts bits = fp8_as_float16<kLanes>(__builtin_convertvector(bytes, Shorts) << 8);
  Float16 halves[kLanes];
  write(halves, bits);
  return load(halves) * kFp8InFloat16;
}

// Each `store` writes `to` [kLanes]. The 16-bit ones round to nearest, with ties to even.
inline void store(float* to, Vec v) { write(to, v); }
inline void store(BFloat16* to, Vec v) { write(to, Isa::narrow_to_bf16(v)); }
inline void store(Float16* to, Vec v) { write(to, Isa::narrow_to_float16(v)); }

// The next two are for the end of a row, where only `count` floats may be left. Only the first
// `count` lanes touch memory, and a load fills the others with `padding`.
inline Vec load(const float* from, int64_t count, float padding = 0) {
  if (__builtin_expect(count >= kLanes, true)) return load(from);
  return Isa::load_first(from, std::max<int64_t>(count, 0), padding);
}

inline void store(float* to, Vec v, int64_t count) {
  if (__builtin_expect(count >= kLanes, true)) return store(to, v);
  Isa::store_first(to, v, std::max<int64_t>(count, 0));
}

// Converts `from` [count] into `to` [padded_count], and pads it with zeros. `padded_count` must be
// a multiple of kLanes.
template <class T>
inline void convert(const float* from, int64_t count, T* to, int64_t padded_count) {
  for (int64_t i = 0; i < padded_count; i += kLanes) store(to + i, load(from + i, count - i));
}

// What `quantize_int8` learns about the values that it quantizes.
struct Quantized {
  float scale;  // It is NaN if any input is not finite.
  int32_t sum;  // The sum of the integers.
};

// Quantizes `from` [count] into `to` [padded_count] as integers from -127 to 127, and pads it with
// zeros. With `LimitsPairSums`, the limit of 127 applies to the sum of the magnitudes of each pair
// of neighbours, before they are rounded.
template <bool LimitsPairSums = false>
inline Quantized quantize_int8(const float* from, int64_t count, int8_t* to, int64_t padded_count) {
  using Pairs = uint64_t __attribute__((vector_size(4 * kLanes)));
  // Magnitudes are compared as integers, which have the same order and put NaN above all others.
  Ints lane_max = Ints(splat(1e-30f));
  for (int64_t i = 0; i < padded_count; i += kLanes) {
    Vec magnitude = Vec(Words(load(from + i, count - i)) & 0x7fffffff);
    if constexpr (LimitsPairSums) magnitude += Vec(Pairs(magnitude) >> 32);
    lane_max = maximum(lane_max, Ints(magnitude));
  }
  const int32_t max_bits = reduce_max(lane_max);
  const float scale = read<float>(&max_bits) / 127;
  const float inverse_scale = 1 / scale;

  Words sums{};
  for (int64_t i = 0; i < padded_count; i += kLanes) {
    const Words biased = Words(load(from + i, count - i) * inverse_scale + kRoundingBias);
    Isa::store_low_bytes(to + i, biased);
    sums += biased - Words(splat(kRoundingBias));
  }
  // Infinity times zero is NaN, so the addition changes only an infinite scale.
  return {scale + scale * 0, int32_t(reduce_sum(sums))};
}

// The dtype of a stored tensor. The values match DTYPE_CODES in arguments.py, but for the last,
// which only PackedMatrix::format returns.
enum class DType : int64_t { kFloat32, kBFloat16, kFloat16, kInt8, kUint8, kFloat8, kWinograd };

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

// Does the same as dispatch_dtype, and also accepts FP8.
template <class Body>
inline void dispatch_factor_dtype(DType dtype, Body body) {
  if (dtype == DType::kFloat8) return body(Float8{});
  dispatch_dtype(dtype, body);
}
