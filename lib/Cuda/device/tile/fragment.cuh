// The FP32 values that one thread holds, and elementwise work on them.

#pragma once

#include "core/formats.cuh"

namespace te {

template <class T, class Value>
TE_DEVICE Vector<T> narrow_vector(const Value &value, int row, int vector) {
  float elements[kVector];
  TE_UNROLL
  for (int element = 0; element < kVector; ++element)
    elements[element] = value.at(row, vector * kVector + element);
  return Vector<T>::narrowed(elements);
}

// A size of one stands for a value that is the same in that direction. Each value serves `Repeat`
// of the thread's columns, as a block's scale does.
template <int Rows, int Columns, int Repeat = 1>
struct Fragment {
  static constexpr int kRows = Rows;
  static constexpr int kColumns = Columns;
  static constexpr int kRepeat = Columns == 1 ? 1 << 20 : Repeat;
  float values[Rows][Columns];

  TE_DEVICE float at(int row, int column) const {
    return values[Rows == 1 ? 0 : row][column / kRepeat];
  }

  // The columns from `8 * vector` on, in format T.
  template <class T>
  TE_DEVICE Vector<T> narrowed(int row, int vector) const {
    return narrow_vector<T>(*this, row, vector);
  }
};

// A fragment of BF16 values, kept as they lie in memory. It takes half the registers until it is
// used, is stored without a conversion, and has its maxima taken two at a time.
template <int Rows, int Vectors>
struct Bf16Fragment {
  static constexpr int kRows = Rows, kColumns = Vectors * kVector, kRepeat = 1;
  Vector<bf16> vectors[Rows][Vectors];

  TE_DEVICE float at(int row, int column) const {
    return vectors[Rows == 1 ? 0 : row][column / kVector].widened(column % kVector);
  }

  template <class T>
  TE_DEVICE Vector<T> narrowed(int row, int vector) const {
    if constexpr (is_same<T, bf16>)
      return vectors[Rows == 1 ? 0 : row][vector];
    else
      return narrow_vector<T>(*this, row, vector);
  }
};

// The same for two rows, which share each word.
template <int Columns>
struct Bf16RowPair {
  static constexpr int kRows = 2, kColumns = Columns, kRepeat = 1;
  u32 words[Columns];

  TE_DEVICE float at(int row, int column) const { return widen_bf16_half(words[column], row); }

  template <class T>
  TE_DEVICE Vector<T> narrowed(int row, int vector) const {
    return narrow_vector<T>(*this, row, vector);
  }
};

TE_DEVICE Fragment<1, 1> constant(float value) { return {{{value}}}; }

template <int First, int... Others>
constexpr int kLeast = First;
template <int First, int Second, int... Others>
constexpr int kLeast<First, Second, Others...> =
    kLeast<(First < Second ? First : Second), Others...>;
template <int... Numbers>
constexpr int kMost = -kLeast<-Numbers...>;

template <auto Function, class... Inputs>
TE_DEVICE auto map(const Inputs &...inputs) {
  using Result =
      Fragment<kMost<Inputs::kRows...>, kMost<Inputs::kColumns...>, kLeast<Inputs::kRepeat...>>;
  Result result;
  TE_UNROLL
  for (int row = 0; row < Result::kRows; ++row) {
    TE_UNROLL
    for (int column = 0; column < Result::kColumns; ++column)
      result.values[row][column] = Function(inputs.at(row, column * Result::kRepeat)...);
  }
  return result;
}

// An infinity times zero is a NaN, and any other product changes nothing.
template <class Value>
TE_DEVICE auto nan_for_infinity(const Value &input) {
  Fragment<Value::kRows, Value::kColumns, Value::kRepeat> result;
  TE_UNROLL
  for (int row = 0; row < Value::kRows; ++row) {
    TE_UNROLL
    for (int column = 0; column < Value::kColumns; ++column) {
      const float value = input.at(row, column * Value::kRepeat);
      result.values[row][column] = fmaf(value, 0, value);
    }
  }
  return result;
}

// Two at a time. Epilogues are short of issue slots.
template <int Rows, int Vectors>
TE_DEVICE auto nan_for_infinity(const Bf16Fragment<Rows, Vectors> &input) {
  Bf16Fragment<Rows, Vectors> result = input;
  TE_UNROLL
  for (int index = 0; index < Rows * Vectors; ++index) {
    TE_UNROLL
    for (u32 &word : result.vectors[index / Vectors][index % Vectors].words)
      word = fma_bf16_pair(word, 0, word);
  }
  return result;
}

// Rounds whole vectors as a store does, so that a value that is also stored is converted once.
template <class T, class Value>
TE_DEVICE auto round_to(const Value &input) {
  Fragment<Value::kRows, Value::kColumns, Value::kRepeat> result;
  TE_UNROLL
  for (int row = 0; row < Value::kRows; ++row) {
    if constexpr (Value::kRepeat == 1) {
      TE_UNROLL
      for (int vector = 0; vector < Value::kColumns / kVector; ++vector) {
        Vector<T> rounded = input.template narrowed<T>(row, vector);
        TE_UNROLL
        for (int element = 0; element < kVector; ++element)
          result.values[row][vector * kVector + element] = rounded.widened(element);
      }
    } else {
      TE_UNROLL
      for (int column = 0; column < Value::kColumns; ++column)
        result.values[row][column] = widen(narrow<T>(input.at(row, column * Value::kRepeat)));
    }
  }
  return result;
}

template <class T, class Value>
  requires(is_same<T, bf16> && Value::kRepeat == 1)
TE_DEVICE auto round_to(const Value &input) {
  Bf16Fragment<Value::kRows, Value::kColumns / kVector> result;
  TE_UNROLL
  for (int row = 0; row < Value::kRows; ++row) {
    TE_UNROLL
    for (int vector = 0; vector < Value::kColumns / kVector; ++vector)
      result.vectors[row][vector] = input.template narrowed<bf16>(row, vector);
  }
  return result;
}

} // namespace te
