// Names the traits of this build's instruction set `Isa`. portable.h says what each trait means.
//
// This folder holds all that differs between processors. No file outside it tests for one.
#pragma once

#include "portable.h"

#if defined(__AVX512F__)
#include "avx512.h"
#elif defined(__AVX2__)
#include "avx2.h"
#elif defined(__aarch64__)
#include "neon.h"
#endif

#if defined(__AVX512BF16__)
using Isa = Avx512Bf16;
#elif defined(__AVX512F__)
using Isa = Avx512;
#elif defined(__AVXVNNI__)
using Isa = AvxVnni;
#elif defined(__AVX2__)
using Isa = Avx2;
#elif defined(__ARM_FEATURE_DOTPROD)
using Isa = NeonDotprod;
#elif defined(__aarch64__)
using Isa = Neon;
#else
using Isa = Portable;
#endif

// Tells the processor that this thread is in a spin loop.
inline void spin_hint() {
#if defined(__x86_64__)
  __builtin_ia32_pause();
#elif defined(__aarch64__)
  asm volatile("yield");
#endif
}
