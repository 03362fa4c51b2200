// A weight, or one phase of it, in the directions of the correlation. Strides count elements.
#pragma once

struct Weight {
  Factor* data;
  long long outputs, inputs, output_stride, input_stride, plane_stride, row_stride, col_stride;

  bool has(int output, int input) const { return output < outputs && input < inputs; }

  Factor* at(int output, int input, int plane, int row, int col) const {
    return data + output * output_stride + input * input_stride + plane * plane_stride +
           row * row_stride + col * col_stride;
  }
};
