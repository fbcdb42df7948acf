// The entry points that are the same on every device. cpu.cpp and cuda.cu each include this once.
#pragma once

#include "quantization/formulas.h"

namespace mylib::quantization {

// Each device defines this.
template <class T, class Reducer>
void reduce(const Reducer& reducer, const QParams& qparams, const Elements& elements,
            Acc<T>* partials, Acc<T>* totals);

void round_elements(int64_t rounding, const Elements& e) { map_elements(e, Round{{}, rounding}); }

void clamp_elements(double low, double high, const Elements& e) {
  map_elements(e, Clamp{{}, low, high});
}

void binarize(const Elements& e) { map_elements(e, Binarize{}); }

void mask_gradient(const Elements& e) { map_elements(e, MaskedGradient{{}, 1}); }

void learned_backward(const QParams& qparams, const Elements& e, void* partials, void* totals) {
  visit_float(e.dtype, [&](auto type) {
    using A = Acc<decltype(type)>;
    reduce<decltype(type)>(LearnedGradients<A>{A(qparams.low), A(qparams.high)}, qparams, e,
                           static_cast<A*>(partials), static_cast<A*>(totals));
  });
}

void finite_range(const Channels& channels, const Elements& e, void* partials, void* totals) {
  visit_float(e.dtype, [&](auto type) {
    using A = Acc<decltype(type)>;
    reduce<decltype(type)>(FiniteRange{}, {channels, nullptr, nullptr, 0, 0}, e,
                           static_cast<A*>(partials), static_cast<A*>(totals));
  });
}

}  // namespace mylib::quantization
