// The FP32 values that one thread holds, and elementwise work on them.

#pragma once

#include "formats.cuh"

namespace te {

// A size of one stands for a value that is the same in that direction.
template <int Rows, int Columns>
struct Fragment {
  static constexpr int kRows = Rows;
  static constexpr int kColumns = Columns;
  float values[Rows][Columns];

  TE_DEVICE float at(int row, int column) const {
    return values[Rows == 1 ? 0 : row][Columns == 1 ? 0 : column];
  }

  // The columns from `8 * vector` on, in format T.
  template <class T>
  TE_DEVICE Vector<T> narrowed(int row, int vector) const {
    float elements[kVector];
    TE_UNROLL
    for (int element = 0; element < kVector; ++element)
      elements[element] = at(row, vector * kVector + element);
    return Vector<T>::narrowed(elements);
  }
};

using Uniform = Fragment<1, 1>;

TE_DEVICE Uniform constant(float value) { return {{{value}}}; }

// The size of a result whose operands have these sizes, each of which is that size or one.
template <int... Sizes>
constexpr int kBroadcast = ((Sizes - 1) | ...) + 1;

template <auto Function, class... Inputs>
TE_DEVICE auto map(const Inputs &...inputs) {
  using Result = Fragment<kBroadcast<Inputs::kRows...>, kBroadcast<Inputs::kColumns...>>;
  Result result;
  TE_UNROLL
  for (int row = 0; row < Result::kRows; ++row) {
    TE_UNROLL
    for (int column = 0; column < Result::kColumns; ++column)
      result.values[row][column] = Function(inputs.at(row, column)...);
  }
  return result;
}

// Rounds in pairs, as a store does, so that a value that is also stored is converted once.
template <class T, int Rows, int Columns>
TE_DEVICE Fragment<Rows, Columns> round_to(const Fragment<Rows, Columns> &input) {
  Fragment<Rows, Columns> result;
  TE_UNROLL
  for (int row = 0; row < Rows; ++row) {
    TE_UNROLL
    for (int first = 0; first < Columns; first += kVector) {
      Vector<T> rounded = input.template narrowed<T>(row, first / kVector);
      TE_UNROLL
      for (int element = 0; element < (Columns == 1 ? 1 : kVector); ++element)
        result.values[row][first + element] = rounded.widened(element);
    }
  }
  return result;
}

} // namespace te
