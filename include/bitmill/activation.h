// The activation functions that ops can apply.
#pragma once

namespace bitmill {

enum class Activation { none, silu, gelu_erf, gelu_tanh, sigmoid, tanh };

}  // namespace bitmill
