// The maths of the gates and of 8-bit activations, for CPU vectors and CUDA scalars alike.
#pragma once

#include "common/math.h"
#include "common/product/qparams.h"

namespace mylib::lstm {

// e^x - 1, for x cut off where both gate functions have long been flat. That saves handling
// overflow, and keeps closed gates from making subnormal numbers, which are slow.
template <class V>
MYLIB_INLINE V bounded_expm1(V x) {
  constexpr bool kDouble = kIsDouble<V>;
  constexpr Scalar<V> kRounder = kDouble ? 0x1.8p52 : 0x1.8p23, kBound = kDouble ? 100 : 40;
  x = clamp(x, -kBound, kBound);
  const V shifted = mul_add(x, splat<V>(1.4426950408889634), splat<V>(kRounder));
  const V n = shifted - kRounder;
  V r = mul_add(n, splat<V>(-0.6931471805599453), x), tail;
  if constexpr (kDouble) {
    tail = polynomial(r, 1. / 2, 1. / 6, 1. / 24, 1. / 120, 1. / 720, 1. / 5040, 1. / 40320,
                      1. / 362880, 1. / 3628800, 1. / 39916800, 1. / 479001600, 1. / 6227020800);
  } else {
    tail = polynomial(r, 0.499999934, 0.166665201, 0.0416683942, 0.00836878051, 0.00138144669);
  }
  const V power = bit_cast<V>((bit_cast<Bits<V>>(shifted) << (kDouble ? 52 : 23)) +
                              bit_cast<Bits<V>>(splat<V>(1)));
  return mul_add(power, mul_add(r * r, tail, r), power - 1);
}

template <class V>
MYLIB_INLINE V gate_sigmoid(V x) {
  return 1 / (bounded_expm1(-x) + 2);
}

template <class V>
MYLIB_INLINE V gate_tanh(V x) {
  const V grown = bounded_expm1(x + x);
  return grown / (grown + 2);
}

// Turns the four gates' sums into their values.
template <class V>
MYLIB_INLINE void activate(V* gates) {
  gates[0] = gate_sigmoid(gates[0]);
  gates[1] = gate_sigmoid(gates[1]);
  gates[2] = gate_tanh(gates[2]);
  gates[3] = gate_sigmoid(gates[3]);
}

template <class V>
MYLIB_INLINE V next_cell(const V* gates, V c) {
  return mul_add(gates[1], c, gates[0] * gates[2]);
}

// A gradient that fades over many steps would pass through the subnormal numbers, which make every
// product that reads them ten times slower. This ends it a little before.
template <class V>
MYLIB_INLINE V unless_faded(V grad) {
  constexpr Scalar<V> kFaded = kIsDouble<V> ? 0x1p-900 : 0x1p-100;
  return magnitude(grad) < kFaded ? V{} : grad;
}

// Turns the gates' values into the gradients of their sums, and `grad_c` into that of `c`, the
// cell state that came in. `grad_out` is that of output gate * tanh(next cell).
template <class V>
MYLIB_INLINE void differentiate(V* gates, V c, V grad_out, V& grad_c) {
  const V input = gates[0], forget = gates[1], cell = gates[2], output = gates[3];
  const V squashed = gate_tanh(next_cell(gates, c));
  const V grad = mul_add(grad_out * output, 1 - squashed * squashed, grad_c);
  gates[0] = grad * cell * (input * (1 - input));
  gates[1] = grad * c * (forget * (1 - forget));
  gates[2] = grad * input * (1 - cell * cell);
  gates[3] = grad_out * squashed * (output * (1 - output));
  MYLIB_UNROLL
  for (int n = 0; n < 4; ++n) gates[n] = unless_faded(gates[n]);
  grad_c = unless_faded(grad * forget);
}

// Turns a GRU's three sums from the input, and its three from the state, into the reset gate, the
// update gate, the candidate and the sum that the reset gate multiplied. Returns the next state.
template <class V>
MYLIB_INLINE V advance_gru(V* gates, const V* from_state, V c) {
  gates[0] = gate_sigmoid(gates[0] + from_state[0]);
  gates[1] = gate_sigmoid(gates[1] + from_state[1]);
  gates[3] = from_state[2];
  gates[2] = gate_tanh(mul_add(gates[0], gates[3], gates[2]));
  return mul_add(gates[1], c - gates[2], gates[2]);
}

// As `differentiate`. The gradients come in the order candidate, reset, update, multiplied sum, so
// that the first three are those of the input's product and the last three those of the state's.
template <class V>
MYLIB_INLINE void differentiate_gru(V* gates, V c, V grad_out, V& grad_c) {
  const V reset = gates[0], update = gates[1], candidate = gates[2], multiplied = gates[3];
  const V grad = grad_out + grad_c;
  gates[0] = grad * (1 - update) * (1 - candidate * candidate);
  gates[1] = gates[0] * multiplied * (reset * (1 - reset));
  gates[2] = grad * (c - candidate) * (update * (1 - update));
  gates[3] = gates[0] * reset;
  MYLIB_UNROLL
  for (int n = 0; n < 4; ++n) gates[n] = unless_faded(gates[n]);
  grad_c = unless_faded(grad * update);
}

}  // namespace mylib::lstm
