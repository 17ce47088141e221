// The multiplication behind `linear` and `experts`. linear.cpp defines it, so that the
// microkernels, which take most of the build's time, are compiled only once.
#pragma once

#include "matmul/activations.h"

// A matrix that computes some or all of the outputs of a linear layer.
struct Segment {
  PackedMatrix matrix;
  const float* bias;  // [outputs], or null
  // [matrix.inputs]: the input that each column multiplies, or null if they are in order. A column
  // with a negative entry is multiplied by zero.
  const int32_t* input_order;
  int64_t first_output;  // It is not 0 for the later segments of a fused matrix.
  FIELDS(matrix, bias, input_order, first_output)
};

// Consecutive rows of a result, and the segments of the weight that computes them.
struct RowRange {
  const Segment* segments;
  int64_t num_segments;
  int64_t first_row;
  int64_t num_rows;  // At least 1.
};

// Describes out = x @ weight.T + bias, and then the gate, if any. Each range has its own weight.
struct Multiplication {
  InputRows x;
  const RowRange* ranges;  // They cover the result in order. Their weights have the same shape.
  int64_t num_ranges;
  Activation activation;
  float* out;         // [rows, out_width]
  int64_t out_width;  // With a gate, it is half the outputs of a weight.
  Pointwise pointwise = Pointwise::kNone;  // It applies only if there is no gate.
};

// The matrices of each dtype are multiplied in one job, however many ranges there are.
void multiply(ThreadPool& pool, const Multiplication& multiplication);
