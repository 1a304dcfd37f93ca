// Stands in for torch's header of this name while CI builds DeepSpeed's operators. They use only
// tensors and their Python bindings. The real header also has all of torch::nn, and a dozen files
// each parse it.
#pragma once
#include <torch/csrc/utils/pybind.h>
#include <torch/types.h>
