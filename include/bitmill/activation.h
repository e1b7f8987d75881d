// The activation functions that ops can apply.
#pragma once

namespace bitmill {

enum class Activation {
  none,
  silu,
  gelu_erf,
  gelu_tanh,
  sigmoid,
  tanh,
  gelu_sigmoid,  // x * sigmoid(1.702 x), also known as quick GELU
  relu,
  relu_squared,
  softplus,
};

}  // namespace bitmill
